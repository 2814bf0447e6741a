"""Putting a drafter or an export into its folder. An earlier one is replaced, and all else there stays."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from distill.console import say
from distill.errors import DistillError
from distill.files import digest, read_json, sync, write_json, write_text
from distill.formats.layout import Config
from distill.target.tensors import WEIGHTS

CONFIG, CARD = "config.json", "README.md"
# What a folder whose notes list no files was written with.
UNLISTED = (WEIGHTS, CARD, "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def notes_in(folder: Path) -> Config:
    """Empty unless we wrote the folder."""
    notes = read_json(folder / CONFIG).get("distill") if (folder / CONFIG).is_file() else None
    return notes if isinstance(notes, dict) else {}


@contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """On the folder's disk, and under fixed names, so that the next attempt clears a killed one's."""
    inside, beside = folder / ".export.partial", folder.parent / f".{folder.name}.partial"
    for left in (inside, beside):
        shutil.rmtree(left, ignore_errors=True)
    scratch = inside if folder.exists() else beside  # a new folder appears whole
    scratch.mkdir(parents=True)
    try:
        yield scratch
    except SafetensorError as error:  # a full disk, say
        raise OSError(f"Cannot write into {folder}: {error}") from None
    finally:
        shutil.rmtree(scratch)


def install(staged: Path, folder: Path, notes: Config, card: str, spared: Path | None = None) -> None:
    """Adds the notes and the card to `staged`, which lies in the folder's scratch, and moves its files in."""
    write_text(staged / CARD, card)
    files = sorted(path.name for path in staged.iterdir() if path.name != CONFIG)
    notes = notes | {"files": files, "card": _mark(staged)}
    write_json(staged / CONFIG, read_json(staged / CONFIG) | {"distill": notes})
    for path in staged.glob("*.safetensors"):  # they are written for the owner alone, and servers run as other users
        shutil.copymode(staged / CONFIG, path)
    sync(staged)
    if not folder.exists():
        staged.rename(folder)
        return

    old = notes_in(folder)
    earlier = {path.name for path in folder.iterdir() if old and path.name in old.get("files", UNLISTED)}
    earlier -= {name for name in earlier if spared and (folder / name).resolve() == spared.resolve()}
    if CARD in earlier and old.get("card") not in (None, _mark(folder)):
        say(f"{folder / CARD} has been edited, so it stays as it is.")
        earlier.remove(CARD)
        files.remove(CARD)
    if foreign := [name for name in files if (folder / name).exists() and name not in earlier]:
        raise DistillError(f"{folder / foreign[0]} was not written by draft-distill. Move it, or name a new folder.")
    # Only renames follow. A kill between two leaves files missing, which the next attempt mends, but never old weights
    # under a new config, which an engine would serve without a word.
    for name in earlier:
        (folder / name).rename(staged.with_name(f"earlier {name}"))
    for name in (CONFIG, *files):
        (staged / name).replace(folder / name)


def _mark(folder: Path) -> str:
    return f"{digest((folder / CARD).read_bytes().hex()):x}"
