"""Results on the terminal. Names, categories and prompts are the user's, so they are printed as text."""

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from distill.evaluation.tables import Figures, Sheet, sheets, summary

CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(9), *range(11, 32), *range(127, 160))}


def plain(words: str, console: Console) -> Text:
    """With escapes for what a terminal would obey, or cannot show."""
    return Text(words.translate(CONTROLS).encode(console.encoding, "backslashreplace").decode(console.encoding))


def show(*parts: Sheet | str) -> None:
    console = Console(highlight=False)
    for part in parts:
        if isinstance(part, str):
            console.print(plain(part, console))
            continue
        columns = (Column(plain(name, console), overflow="fold") for name in part.headers)
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
        for row in part.rows:
            table.add_row(*(plain(cell, console) for cell in row))
        console.line()
        console.print(table)
        if part.note:
            console.print(plain(part.note, console), style="dim")


def print_report(report: Figures) -> None:
    shown = [sheet for key, sheet in sheets(report).items() if key != "contexts"]
    show(f"{report['drafter']} for {report['target']}", summary(report), *shown, "", report["verdict"]["text"])
