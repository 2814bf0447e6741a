"""From rows of any known shape to conversations."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from distill.console import say
from distill.corpus.messages import Message, Unusable, pair_calls, to_list, to_messages, to_object, to_text, to_tools
from distill.corpus.rows import BadRow, Line, parse_json
from distill.corpus.sources import source_rows
from distill.errors import DistillError, nearest

Columns = Mapping[str, list[str]]
Values = dict[str, Any]  # a row's, under the keys of `COLUMNS`
COLUMNS = {  # what a row may hold, and the names that it goes by
    "messages": ["messages", "conversations", "conversation"],
    "prompt": ["prompt", "instruction", "question", "query", "problem"],
    "turns": ["turns"],
    "tokens": ["input_ids", "token_ids"],
    "text": ["text"],
    "input": ["input", "context"],
    "completion": ["completion", "output", "response", "answer", "solution"],
    "system": ["system", "system_prompt"],
    "history": ["history"],
    "tools": ["tools", "functions"],
    "mask": ["trained", "loss_mask", "assistant_masks", "completion_mask"],
    "labels": ["labels"],
    "attention_mask": ["attention_mask"],
    "category": ["category"],
}
SHAPES = ("messages", "prompt", "turns", "tokens", "text")  # the first that a row has says what it is
RAW = "raw"  # the role of plain text and of token ids, which no template renders


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]  # up to the last reply, or the first of `turns`
    place: str  # file and line, for messages
    category: str = "all"
    later_turns: tuple[str, ...] = ()
    ending: list[Message] = field(default_factory=list)  # the given reply that follows `messages`
    tools: list[dict[str, Any]] = field(default_factory=list)
    is_line: bool = False  # of a text file: a base model trains on it as plain text

    @property
    def conversation(self) -> list[Message]:
        """All of it, with an empty reply wherever one is due and none is given."""
        due = {"role": "assistant", "content": ""}
        later = [message for turn in self.later_turns for message in (due, {"role": "user", "content": turn})]
        return [*self.messages, *later, *(self.ending or [due])]


class Layout:
    """Which of a row's columns holds what: the user's names for them come first, then the usual ones."""

    def __init__(self, columns: Columns) -> None:
        if unknown := [key for key in columns if key not in COLUMNS]:
            raise DistillError(f"`columns` maps the unknown '{unknown[0]}'. {nearest(unknown[0], COLUMNS)}")
        self.own = {key: [name.strip().lower() for name in names] for key, names in columns.items()}
        self.mapped = {name for names in self.own.values() for name in names}
        usual = {key: [name for name in names if name not in self.mapped] for key, names in COLUMNS.items()}
        self.names = {key: self.own.get(key, []) + usual[key] for key in COLUMNS}
        self.known = {name for names in self.names.values() for name in names}

    def values(self, row: Any) -> Values:
        """Each from the first of its columns that is not empty."""
        filled = {name: value for name, value in to_object(row).items() if value != ""}
        values = {key: filled[name] for key, names in self.names.items() for name in names[::-1] if name in filled}
        if "prompt" in filled and "input" not in self.own:  # it is whole, unlike an instruction
            values.pop("input", None)
        return values

    def shape(self, present: set[str], values: Values) -> str | None:
        """`present` are the row's columns, the empty ones too. A mapped column decides over the usual ones."""
        shapes = [key for key in SHAPES if present.intersection(self.own.get(key, ()))]
        shapes = shapes or [key for key in SHAPES if present.intersection(self.names[key])]
        if not shapes and not all(present.intersection(self.names[key]) for key in ("input", "completion")):
            return None
        *ahead, last = [key for key in shapes if key in values] or ["prompt"]
        for key in ahead:  # `conversation` and `turns` are also names for an id and a count
            if key not in ("messages", "turns") or isinstance(_unpacked(values[key]), list):
                return key
        return last


def read_prompts(source: str | Path, columns: Columns | None = None) -> list[Prompt]:
    """For evaluation, where every row counts."""
    return list(stream(source, columns))


def stream(
    source: str | Path, columns: Columns | None = None, notes: Counter[str] | None = None, limit: int | None = None
) -> Iterator[Prompt]:
    """With `notes`, which is for training, unusable rows are counted there instead of refused."""
    layout, shapes, failure = Layout(columns or {}), set[str](), ""
    section = "eval" if notes is None else "data"
    for place, row in islice(source_rows(source, layout.known, training=notes is not None), limit):
        try:
            values, present = layout.values(row), {name.strip().lower() for name in row}
            if not (shape := layout.shape(present, values)):
                raise BadRow(
                    f"needs 'messages', 'prompt' or another known column; it has {list(row)!r:.200}. "
                    f"Map yours with `{section}.columns` or --columns, as in {{prompt: body}}."
                )
            if isinstance(row, Line) and shape == "text" and shape not in layout.own:
                shape = "line"
            prompt = _writable(_prompt(shape, values, place))
        except Unusable as reason:
            failure = failure or f"{place} has {reason}."
            if notes is None:
                raise DistillError(failure) from None
            notes[f"rows dropped: {reason}"] += 1
            continue
        except BadRow as error:
            raise DistillError(f"{place} {error}") from None
        if layout.mapped and not layout.mapped & present and notes is not None:
            notes["rows read without `data.columns`: they have none of them"] += 1
        if shape == "text" and shape not in {*shapes, *layout.own}:
            say(f"{source} is read as plain text. If it holds prompts, set `{section}.columns` to {{prompt: text}}.")
        shapes.add(shape)
        yield prompt
    if not shapes:
        raise DistillError(f"{source} holds no prompts. {failure}".strip())


def summary(notes: Counter[str]) -> str:
    """A line for each reason, the commonest first."""
    return "".join(f"\n  {count:,} {reason}" for reason, count in notes.most_common(20))


def _prompt(shape: str, values: Values, place: str) -> Prompt:
    category = str(values.get("category") or "all")
    if shape == "line":
        return Prompt([{"role": "user", "content": values["text"]}], place, is_line=True)
    if shape == "tokens":
        return Prompt([_tokens(values)], place, category)
    if shape == "text":
        if not (text := to_text(values["text"])).strip():
            raise Unusable("no text")
        return Prompt([{"role": RAW, "content": text}], place, category)
    given, later = _asked(shape, values)
    reply = _spoken(values.get("completion"))
    spoken = isinstance(reply, list) and all(isinstance(item, dict) and "role" in item for item in reply)
    if given and given[-1]["role"] != "assistant" and not later and (spoken or isinstance(reply, str | int | float)):
        given += to_messages(reply, "assistant")
    if given and given[0]["role"] != "system" and (system := to_text(values.get("system"))):
        given.insert(0, {"role": "system", "content": system})
    if not any(message["role"] == "user" and message["content"].strip() for message in given):
        raise Unusable("no user message to reply to")
    pair_calls(given)
    end = max(at for at, message in enumerate(given, 1) if message["role"] != "assistant")
    tools = to_tools(values.get("tools") or [])
    return Prompt(given[:end], place, category, tuple(map(to_text, later)), given[end:], tools)


def _asked(shape: str, values: Values) -> tuple[list[Message], list[Any]]:
    """The messages before the completion, and the user's later turns."""
    if shape == "messages":
        return to_messages(_unpacked(values["messages"])), []
    if shape == "turns":
        turns = to_list(values["turns"])
        first, *later = [turns] if not turns or isinstance(turns[0], dict) else turns
        return to_messages(first), later
    if isinstance(prompt := _spoken(values.get("prompt")), list):
        return to_messages(prompt), []
    history, given = _unpacked(values.get("history")), []
    for earlier in history if isinstance(history, list) else []:  # messages, or pairs of texts
        pair = earlier if isinstance(earlier, list) else []
        said = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), pair, strict=False)]
        given += to_messages(said or [earlier])
    return given + to_messages("\n\n".join(to_text(values[key]) for key in ("prompt", "input") if key in values)), []


def _tokens(values: Values) -> Message:
    lists = {key: to_list(values[key]) for key in ("tokens", "mask", "labels", "attention_mask") if key in values}
    ids = lists["tokens"]
    for key, numbers in lists.items():
        if len(numbers) != len(ids) or not all(isinstance(number, int) for number in numbers):
            raise BadRow(f"needs a whole number for each token in its {key}.")
    mask = lists.get("mask") or [label != -100 for label in lists.get("labels", ids)]
    kept = [at for at, seen in enumerate(lists.get("attention_mask", [1] * len(ids))) if seen]
    if not any(mask[at] for at in kept[1:]):
        raise Unusable("no token to train on")
    return {"role": RAW, "content": "", "ids": [ids[at] for at in kept], "trained": [bool(mask[at]) for at in kept]}


def _unpacked(value: Any) -> Any:
    """Tables, and many files, hold a list as a string of JSON."""
    return parse_json(value) if isinstance(value, str) and re.match(r"\s*\[\s*[\[\]{\"]", value) else value


def _spoken(value: Any) -> Any:
    """A cell that holds messages as JSON. Any other JSON is the user's text."""
    if isinstance(value, str) and re.fullmatch(r"\[\{'(role|content)': .*\}\]", value, re.DOTALL):
        raise BadRow("holds messages as Python prints them. Write them as JSON, or save the table as JSON Lines.")
    with suppress(BadRow):
        items = _unpacked(value)
        is_list = isinstance(items, list) and items
        if is_list and all(isinstance(item, dict) and {"role", "content"} <= set(item) for item in items):
            return items
    return value


def _writable(prompt: Prompt) -> Prompt:
    """What is not would fail later, in the tokenizer or in the corpus's hash."""
    try:
        json.dumps([prompt.conversation, prompt.tools, prompt.category], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRow("holds half of a Unicode surrogate pair.") from None
    except TypeError as error:
        raise BadRow(f"holds a value that is not text: {error}") from None
    return prompt
