"""From the name of a source, which is a file, a folder, a glob or on the hub, to its rows."""

import glob
import re
from collections.abc import Collection
from pathlib import Path

from distill.console import say
from distill.corpus.rows import FORMATS, Rows, arrow_rows, file_rows, format_of
from distill.errors import DistillError

HELD_OUT = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])")
NOT_DATA = re.compile(r"(^|/)(\.|readme|licen[cs]e|dataset_(infos?|dict)\.json|state\.json)")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+){0,2}")


def source_rows(source: str | Path, columns: Collection[str], training: bool = True) -> Rows:
    """`columns` are the names that a table's header may have. Unless for `training`, the held-out split is read."""
    path = Path(source).expanduser()
    if path.is_dir():
        files = _folder(path, training)
    elif path.exists():
        files = [path]
    elif HUB_NAME.fullmatch(str(source)) and not path.parent.exists() and format_of(path) not in FORMATS:
        yield from _hub(str(source), "train" if training else "test")
        return
    else:
        files = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
    if not files:
        raise DistillError(f"There is no prompt file {'in ' * path.is_dir()}'{source}'.")
    for file in files:
        try:
            yield from file_rows(file, columns)
        except DistillError:
            raise
        except Exception as error:  # each decompressor has its own
            raise DistillError(f"Cannot read {file}: {error}") from None


def _folder(folder: Path, training: bool) -> list[Path]:
    names = {path: path.relative_to(folder).as_posix().lower() for path in sorted(folder.rglob("*")) if path.is_file()}
    files = [path for path, name in names.items() if format_of(path) in FORMATS and not NOT_DATA.search(name)]
    chosen = [path for path in files if bool(HELD_OUT.search(names[path])) != training] or files
    if others := sorted(set(files) - set(chosen)):
        say(f"Left out {len(others):,} files of {folder} that are named for another split, such as {others[0].name}.")
    return chosen


def _hub(source: str, usual: str) -> Rows:
    """`owner/name`, `owner/name:split` or `owner/name:subset:split`."""
    import datasets

    name, *parts = source.split(":")
    try:
        splits = datasets.load_dataset(name, *parts[:-1], streaming=True)
        split = parts[-1] if parts else next(iter(splits)) if len(splits) == 1 else usual
        if split not in splits:
            raise ValueError(f"it has no split '{split}'; write {name}:SPLIT with one of {', '.join(splits)}")
        yield from arrow_rows(splits[split], source)
    except Exception as error:  # the hub, its file systems and its readers have no error in common
        raise DistillError(f"'{source}' is no file, and cannot be read from the hub: {str(error)[:400]}") from None
