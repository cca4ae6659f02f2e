"""fakequant for PaddlePaddle. Importing this registers its operators."""

# The adapter is imported now so that to_static finds its marks on fakequant's functions.
from . import _adapter, ops  # noqa: F401
from ._accelerate import accelerate
from ._convert import convert
from ._factories import Observer, Quanter

__all__ = ["Observer", "Quanter", "accelerate", "convert", "ops"]
