"""The one error that users are meant to read."""

import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.metadata import requires


class DistillError(Exception):
    """A cause that the user can mend. The command line prints it without a traceback."""


def nearest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the valid choice closest to `word`."""
    return f"The nearest valid one is '{get_close_matches(str(word).lower(), list(choices), n=1, cutoff=0)[0]}'."


@contextmanager
def needs(extra: str, what: str) -> Iterator[None]:
    """Around the imports of an optional library.

    The hint names the extra's libraries. Naming this project would need a checkout, or find a stranger's on an index.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        stated = requires("draft-distill") or []
        libraries = [line.partition(";")[0] for line in stated if line.endswith(f"extra == '{extra}'")]
        command = shlex.join([sys.executable, "-m", "pip", "install", *libraries])
        raise DistillError(f"{what} needs {error.name}. Run: {command}") from None
