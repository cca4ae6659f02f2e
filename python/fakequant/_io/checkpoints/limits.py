"""Refusals that come before a tensor is read."""

DEFAULT_LIMIT = 4 * 2**30


class Refusal(ValueError):
    """Its message says all that there is to say, but for the file's name."""


def check_limit(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(
            f"{name!r} takes {size:,} bytes, over the limit of {limit:,}; raise --max-tensor-size"
        )
