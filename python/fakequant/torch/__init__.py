"""PyTorch support. `fakequant`'s own functions take torch tensors with no import from here."""

__all__: list[str] = []
