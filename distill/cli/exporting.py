"""The command that writes a drafter for an engine."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from distill.settings import Engine

if TYPE_CHECKING:
    pass


def export(
    drafter: Annotated[str, Argument(help="The folder of a drafter that draft-distill trained.")],
    to: Annotated[Engine, Option(help="The engine.")],
    out: Annotated[Path, Option(help="A new or empty folder, or an earlier export.")],
) -> None:
    """Write a drafter for an engine, and print the command that serves it."""
    from distill.formats.export import export as write

    print(write(drafter, to, out))


COMMANDS = (export,)
