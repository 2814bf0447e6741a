"""From a file to its rows, one at a time, each with its place.

The JSON and CSV readers of `datasets` and pyarrow name no line, hold an array whole and guess types. So these two feed
the standard library's parsers.
"""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import fsspec

from distill.errors import DistillError

Rows = Iterator[tuple[str, Any]]
ROW_LIMIT = 16 << 20  # characters
DEPTH_LIMIT = 100  # of nested lists and objects
CHUNK = 1 << 16  # characters read at once
HEADER_LINES = 20  # searched for a table's header
FORMATS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".txt")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")


class BadRow(DistillError):
    """What is wrong with a row, in words that follow its place."""


class Line(dict[str, str]):
    """The row that a line of a text file is. Whether its `text` is a prompt depends on the target."""


def format_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def file_rows(path: Path, columns: Collection[str]) -> Rows:
    """A table's header is known by its `columns`."""
    kind = format_of(path)
    if kind in (".zip", ".tar", ".tgz", ".xlsx", ".xls", ".ods"):
        raise DistillError(f"{path} is an archive or a workbook. Unpack it, or save it as CSV UTF-8.")
    if kind in (".parquet", ".arrow"):
        yield from arrow_rows((row for batch in _batches(path) for row in batch.to_pylist()), path)
        return
    unpacked = fsspec.filesystem("file").open(str(path), compression="infer")
    with io.TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape") as file:
        if kind not in (".csv", ".tsv", ".txt"):
            yield from _json(file, path)
            return
        lines = _lines(file, path)
        head = list(islice(lines, HEADER_LINES))
        first = next(filter(str.strip, head), "")
        if kind == ".txt" and re.match(r'\s*\[?\s*\{\s*"', "".join(head)):  # as Notepad names what it saves
            yield from _json(file, path, "".join(head))
        elif kind == ".txt" and not ("\t" in first and _known(first.split("\t"), columns)):
            for number, line in enumerate(chain(head, lines), 1):
                if line.strip():
                    yield f"{path}, line {number}", Line(text=line.rstrip())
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
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"[\s,\ufeff]+")

    def read_on() -> bool:
        """Doubles what is held of a long row, up to just past the limit."""
        nonlocal text, at
        rest = text[at:]
        more = file.read(min(max(CHUNK, len(rest)), max(0, ROW_LIMIT + 1 - len(rest))))
        text, at = rest + _utf8(more, path, line + rest.count("\n")), 0
        return bool(more)

    while at < len(text) or read_on():
        if between := gap.match(text, at):
            end = between.end()
        elif text[at] == ("]" if in_array else "["):
            in_array, end = not in_array, at + 1
        else:
            place = f"{path}, line {line}"
            try:
                row, end = decode(text, at)
                _check_depth(row)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(text) - error.pos < 16  # or in a word or an escape
                broken = line + text.count("\n", at, error.pos)
                if cut and read_on():
                    continue
                if cut and len(text) > ROW_LIMIT:
                    raise _too_long(place) from None
                raise DistillError(f"{place} {_not_json(error, f' in line {broken}' * (broken > line))}") from None
            except (ValueError, RecursionError) as error:
                raise DistillError(f"{place} {_not_json(error)}") from None
            yield place, row
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise DistillError(f"{path} ends before its closing bracket, so it was cut short.")


def parse_json(text: str) -> Any:
    """JSON inside a cell or a string, under the same limits as a row's."""
    try:
        _check_depth(value := json.loads(text))
    except (ValueError, RecursionError) as error:
        raise BadRow(_not_json(error)) from None
    return value


def _check_depth(value: Any, levels: int = DEPTH_LIMIT) -> None:
    if not levels:
        raise RecursionError
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(item, (dict, list)):
            _check_depth(item, levels - 1)


def _not_json(error: Exception, where: str = "") -> str:
    if isinstance(error, RecursionError):
        return f"is nested too deeply: the limit is {DEPTH_LIMIT} levels."
    if isinstance(error, json.JSONDecodeError):
        return f"is not JSON ({error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 20]!r}{where})."
    return "is not JSON (a number is too long)."


def _table(head: list[str], lines: Iterator[str], path: Path, columns: Collection[str]) -> Rows:
    """Every cell is text. The header decides the separator, and what stands above it is a title."""
    csv.field_size_limit(ROW_LIMIT)
    known, skipped, separator = min(_headers(head, columns), key=lambda header: (-header[0], header[1]))
    if not known:
        raise DistillError(
            f"{path} has no header that names a `prompt` or another known column; it begins {head[0].strip()[:80]!r}. "
            "Add one, or map yours with `data.columns`, `eval.columns` or --columns."
        )
    separator = separator if separator in head[skipped] else "\x1f"  # in a single column, commas are text
    reader = csv.reader(chain(head[skipped:], lines), delimiter=separator, skipinitialspace=True, strict=True)
    place = f"{path}, line {skipped + 1}"
    try:
        names = _names(next(reader))
        if twice := [name for name in columns if names.count(name) > 1]:
            raise DistillError(f"{place} names the column '{twice[0]}' twice.")
        while True:
            place = f"{path}, line {skipped + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(names) :]):
                raise DistillError(f"{place} has more cells than the header. Put text with a {separator!r} in quotes.")
            if "".join(cells).strip() in ("", "```") or _names(cells) == names:  # joined files repeat their header
                continue
            if any(name in columns for name in names[len(cells) :]):
                raise DistillError(f"{place} has fewer cells than the header. Put text with line breaks in quotes.")
            yield place, {name: x if "\n" in x else x.strip(" ") for name, x in zip(names, cells, strict=False)}
    except csv.Error as error:
        advice = "Check its quotes: one inside text is written twice."
        raise DistillError(f"{place} is not CSV ({error}). {advice}") from None


def _headers(head: list[str], columns: Collection[str]) -> Iterator[tuple[int, int, str]]:
    """Lines that might be the header: how many known columns each names, its number, and its separator."""
    quoted = False  # whether the line goes on with a cell, which may hold a table of its own
    for number, line in enumerate(head):
        for separator in () if quoted else ",;\t|":
            yield min(2, _known(line.split(separator), columns)), number, separator  # a title may name one
        quoted ^= line.count('"') % 2 == 1


def _names(cells: Iterable[str]) -> list[str]:
    return [cell.strip().strip('\ufeff"').strip().lower() for cell in cells]


def _known(cells: Iterable[str], columns: Collection[str]) -> int:
    return sum(name in columns for name in _names(cells))


def _batches(path: Path) -> Any:
    import pyarrow.parquet

    if format_of(path) == ".arrow":  # what `datasets` saves to disk
        return pyarrow.ipc.open_stream(str(path))
    return pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False).iter_batches(256, use_threads=False)


def arrow_rows(table: Iterable[dict[str, Any]], name: object) -> Rows:
    """Arrow gives each object the keys of all the others, and a tool's call must not gain arguments so."""
    for number, row in enumerate(table, 1):
        yield f"{name}, row {number}", {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
