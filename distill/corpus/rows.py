"""From a file, folder, glob or hub name to its rows, one at a time, each with its place.

`datasets` reads the hub. Its JSON and CSV readers name no line, hold an array whole and guess types, so ours do those.
"""

import csv
import glob
import io
import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import fsspec

from distill.console import say
from distill.errors import DistillError

Rows = Iterator[tuple[str, Any]]
ROW_LIMIT = 16 << 20  # characters
DEPTH_LIMIT = 100  # of nested lists and objects
CHUNK = 1 << 16  # characters read at once
HEADER_LINES = 20  # searched for a table's header
FORMATS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".txt")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
HELD_OUT = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])")
NOT_DATA = re.compile(r"(^|/)(\.|readme|licen[cs]e|dataset_(infos?|dict)\.json|state\.json)")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+){0,2}")


def rows(source: str | Path, columns: Collection[str], training: bool = True) -> Rows:
    """A table's header is the line that names most of `columns`."""
    path = Path(source).expanduser()
    if path.is_dir():
        files = _folder(path, training)
    elif path.exists():
        files = [path]
    else:
        files = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
        if not files and HUB_NAME.fullmatch(str(source)) and not path.parent.exists() and _format(path) not in FORMATS:
            yield from _hub(str(source), "train" if training else "test")
            return
    if not files:
        raise DistillError(f"There is no prompt file {'in ' * path.is_dir()}'{source}'.")
    for file in files:
        try:
            yield from _file(file, columns)
        except DistillError:
            raise
        except Exception as error:  # each decompressor has its own
            raise DistillError(f"Cannot read {file}: {error}") from None


def parse_json(text: str, place: str) -> Any:
    """JSON inside a cell or a string, under the same limits as a row's."""
    try:
        return _shallow(json.loads(text), text, place)
    except (ValueError, RecursionError) as error:
        raise _not_json(error, place) from None


def _folder(folder: Path, training: bool) -> list[Path]:
    names = {path: path.relative_to(folder).as_posix().lower() for path in sorted(folder.rglob("*")) if path.is_file()}
    files = [path for path, name in names.items() if _format(path) in FORMATS and not NOT_DATA.search(name)]
    chosen = [path for path in files if bool(HELD_OUT.search(names[path])) != training] or files
    if others := sorted(set(files) - set(chosen)):
        say(f"Left out {len(others):,} files of {folder} that are named for another split, such as {others[0].name}.")
    return chosen


def _format(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _file(path: Path, columns: Collection[str]) -> Rows:
    kind = _format(path)
    if kind in (".zip", ".tar", ".tgz", ".xlsx", ".xls", ".ods"):
        raise DistillError(f"{path} is an archive or a workbook. Unpack it, or save it as CSV UTF-8.")
    if kind in (".parquet", ".arrow"):
        yield from _arrow(path, kind)
        return
    with io.TextIOWrapper(
        fsspec.filesystem("file").open(str(path), compression="infer"), "utf-8-sig", "surrogateescape"
    ) as file:
        if kind not in (".csv", ".tsv", ".txt"):
            yield from _json(file, path)
            return
        lines = _lines(file, path)
        head = list(islice(lines, HEADER_LINES))
        first = head[0] if head else ""
        if kind == ".txt" and first.startswith(('{"', "[{")):  # as Notepad names what it saves
            yield from _json(file, path, "".join(head))
        elif kind == ".txt" and not ("\t" in first and _known(first, "\t", columns)):
            for number, line in enumerate(chain(head, lines), 1):
                if line.strip():
                    yield f"{path}, line {number}", {"text": line.rstrip()}
        elif head:
            yield from _table(head, lines, path, columns)


def _utf8(text: str, path: Path, line: int) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise DistillError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    return text


def _too_long(place: str) -> DistillError:
    return DistillError(f"{place} is longer than the limit of {ROW_LIMIT:,} characters.")


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, ROW_LIMIT + 1), ""), 1):
        if len(line) > ROW_LIMIT:
            raise _too_long(f"{path}, line {number}")
        yield _utf8(line, path, number)


def _json(file: IO[str], path: Path, text: str = "") -> Rows:
    """Objects one after another, or in an array, however they are spread over lines. `text` is read already."""
    at, line, in_array = 0, 1, False
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"[\s,\ufeff]*")

    def read_on() -> bool:
        nonlocal text, at
        more = file.read(min(max(CHUNK, len(text) - at), max(0, ROW_LIMIT + 1 - len(text) + at)))
        text, at = text[at:] + _utf8(more, path, line + text.count("\n", at)), 0
        return bool(more)

    while at < len(text) or read_on():
        end = gap.match(text, at).end()  # type: ignore[union-attr]
        if end == at and text[at] == "[]"[in_array]:
            in_array, end = not in_array, at + 1
        elif end == at:
            place = f"{path}, line {line}"
            try:
                row, end = decode(text, at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(text) - error.pos < 16  # or in a word or an escape
                broken = line + text.count("\n", at, error.pos)
                if cut and read_on():
                    continue
                if cut and len(text) > ROW_LIMIT:
                    raise _too_long(place) from None
                where = f" at {error.doc[error.pos : error.pos + 20]!r}" + f" in line {broken}" * (broken > line)
                raise _not_json(error, place, where) from None
            except (ValueError, RecursionError) as error:
                raise _not_json(error, place) from None
            yield place, _shallow(row, text[at:end], place)
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise DistillError(f"{path} ends before its closing bracket, so it was cut short.")


def _not_json(error: Exception, place: str, where: str = "") -> DistillError:
    if isinstance(error, RecursionError):
        return DistillError(f"{place} is nested too deeply: the limit is {DEPTH_LIMIT} levels.")
    return DistillError(
        f"{place} is not JSON ({getattr(error, 'msg', 'a number is too long').removesuffix(' at')}{where})."
    )


def _shallow(value: Any, text: str, place: str) -> Any:
    level = [value] if text.count("[") + text.count("{") > DEPTH_LIMIT else []
    for _ in range(DEPTH_LIMIT):
        if not level:
            break
        inside = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for item in chain.from_iterable(inside) if isinstance(item, dict | list)]
    if level:
        raise _not_json(RecursionError(), place)
    return value


def _known(line: str, separator: str, columns: Collection[str]) -> int:
    return sum(cell.strip().strip('"').strip().lower() in columns for cell in line.split(separator))


def _table(head: list[str], lines: Iterator[str], path: Path, columns: Collection[str]) -> Rows:
    """Every cell is text. The header decides the separator, and what stands above it is a title."""
    options = [(number, separator) for number in range(len(head)) for separator in ",;\t|"]
    skipped, separator = max(options, key=lambda option: _known(head[option[0]], option[1], columns))
    if not _known(head[skipped], separator, columns):
        raise DistillError(
            f"{path} has no header that names a `prompt` or another known column; it begins {head[0].strip()[:80]!r}. "
            "Add one, or map yours with `data.columns`."
        )
    csv.field_size_limit(ROW_LIMIT)
    separator = separator if separator in head[skipped] else "\x1f"  # in a single column, commas are text
    reader = csv.reader(chain(head[skipped:], lines), delimiter=separator, skipinitialspace=True, strict=True)
    place = f"{path}, line {skipped + 1}"
    try:
        names = [name.strip().lower() for name in next(reader)]
        if twice := [name for name in columns if names.count(name) > 1]:
            raise DistillError(f"{place} names the column '{twice[0]}' twice.")
        while True:
            place = f"{path}, line {skipped + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(names) :]):
                raise DistillError(f"{place} has more cells than the header. Put text with a {separator!r} in quotes.")
            if "".join(cells).strip() in ("", "```"):
                continue
            if any(name in columns for name in names[len(cells) :]):
                raise DistillError(f"{place} has fewer cells than the header. Put text with line breaks in quotes.")
            yield place, {name: x if "\n" in x else x.strip(" ") for name, x in zip(names, cells, strict=False)}
    except csv.Error as error:
        raise DistillError(
            f"{place} is not CSV ({error}). Check its quotes: one inside text is written twice."
        ) from None


def _arrow(path: Path, kind: str) -> Rows:
    import pyarrow.parquet

    if kind == ".arrow":  # what `datasets` saves to disk
        batches = pyarrow.ipc.open_stream(str(path))
    else:
        table = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(256, use_threads=False)
    for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
        yield f"{path}, row {number}", dict.fromkeys(row) | _without_nulls(row)


def _hub(source: str, usual: str) -> Rows:
    """`owner/name`, `owner/name:split` or `owner/name:subset:split`."""
    import datasets

    name, *parts = source.split(":")
    try:
        splits = datasets.load_dataset(name, *parts[:-1], streaming=True)
        split = parts[-1] if parts else next(iter(splits)) if len(splits) == 1 else usual
        if split not in splits:
            raise ValueError(f"it has no split '{split}'; write {name}:SPLIT with one of {', '.join(splits)}")
        for number, row in enumerate(splits[split], 1):
            yield f"{source}, row {number}", dict.fromkeys(row) | _without_nulls(row)
    except Exception as error:  # the hub, its file systems and its readers have no error in common
        raise DistillError(f"'{source}' is no file, and cannot be read from the hub: {str(error)[:400]}") from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, and a tool's call must not gain arguments so."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
