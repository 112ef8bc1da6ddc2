"""Errors that a user can put right. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class TensorretError(Exception):
    """A message of one or two lines that names the cause and the remedy."""


class ImageError(TensorretError):
    """One image cannot be used. A run over many skips it and lists this message as the reason."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> TensorretError:
    """Build the error for a misspelt name, offering the nearest valid ones or else all of them."""
    names = sorted(valid)
    if nearest := get_close_matches(str(name), names):
        return TensorretError(f"Unknown {kind} '{name}'. Did you mean {' or '.join(nearest)}?")
    return TensorretError(f"Unknown {kind} '{name}'. Choose from: {', '.join(names)}.")
