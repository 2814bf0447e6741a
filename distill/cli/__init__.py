"""The commands. Heavy imports wait until a command has checked its input."""

import sys

import typer

from distill.cli import bundling, exporting, inspecting, measuring, stages
from distill.console import say
from distill.errors import DistillError

app = typer.Typer(
    help="Distil, measure and export drafters for speculative decoding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for command in (*stages.COMMANDS, *inspecting.COMMANDS, *measuring.COMMANDS, *exporting.COMMANDS, *bundling.COMMANDS):
    app.command({"evaluate": "eval"}.get(command.__name__))(command)


def main() -> None:
    try:
        app(prog_name="distill")
    except (DistillError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(2)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which this module does not import
            raise
        say(f"Error: {str(error).split('. Of the allocated')[0]}. `distill plan` shows what each stage needs.")
        sys.exit(2)
