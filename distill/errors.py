"""The one error that users are meant to read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class DistillError(Exception):
    """A cause that the user can mend. The command line prints it without a traceback."""


def nearest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the valid choice closest to `word`."""
    return f"The nearest valid one is '{get_close_matches(str(word).lower(), list(choices), n=1, cutoff=0)[0]}'."


@contextmanager
def needs(extra: str, what: str) -> Iterator[None]:
    """Around the imports of an optional library."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DistillError(f"{what} needs {error.name}. In the checkout, run: pip install '.[{extra}]'") from None
