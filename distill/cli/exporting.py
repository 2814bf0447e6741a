"""The command that writes a drafter for an engine."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from distill.settings.export import Engine, ExportSettings, Precision


def export(
    drafter: Annotated[str, Argument(help="A folder or hub name, in any layout that we read.")],
    to: Annotated[Engine, Option(help="The engine.", case_sensitive=False)],
    out: Annotated[Path, Option(help="A new or empty folder, or an earlier export.")],
    target: Annotated[str | None, Option(help="A folder or hub name. Default: the one the drafter remembers.")] = None,
    adapter: Annotated[str | None, Option(help="Its LoRA adapter. Default: the one the drafter remembers.")] = None,
    draft_tokens: Annotated[int | None, Option(help="Tokens drafted in a round. Default: the drafter's.")] = None,
    gguf: Annotated[Precision, Option(help="Precision of the files for llama.cpp.", case_sensitive=False)] = "f16",
    target_gguf: Annotated[str | None, Option(help="A GGUF of the target. Default: one is written.")] = None,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the target's own code.")] = False,
) -> None:
    """Write a drafter for an engine, check what was written, and print the command that serves it."""
    from distill.formats import export as exporting
    from distill.formats.checkpoint import Stored

    stored, settings = Stored(drafter), ExportSettings(gguf=gguf, target_gguf=target_gguf)
    exporting.check_engine(to, stored.family, stored.reduced)
    model = exporting.target_of(stored, target, trust_remote_code, adapter)
    print(exporting.export(drafter, to, out.expanduser(), model, settings, draft_tokens))


COMMANDS = (export,)
