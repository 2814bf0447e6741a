"""The one error that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class DistillError(Exception):
    """A cause that the user can mend. The command line prints it without a traceback."""


def nearest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the valid choice closest to `word`."""
    return f"The nearest valid one is '{get_close_matches(str(word).lower(), list(choices), n=1, cutoff=0)[0]}'."
