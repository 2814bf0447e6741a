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

from distill.corpus.rows import parse_json, rows
from distill.errors import DistillError, nearest

Message = dict[str, Any]
Columns = Mapping[str, list[str]]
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
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")
RAW = "raw"  # the role of plain text and of token ids, which no template renders


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]  # up to the last reply, or the first of `turns`
    place: str  # file and line, for messages
    category: str = "all"
    later_turns: tuple[str, ...] = ()
    ending: list[Message] = field(default_factory=list)  # the given reply that follows `messages`
    tools: list[dict[str, Any]] = field(default_factory=list)

    @property
    def conversation(self) -> list[Message]:
        """All of it, with an empty reply wherever one is due and none is given."""
        due = {"role": "assistant", "content": ""}
        later = [message for turn in self.later_turns for message in (due, {"role": "user", "content": turn})]
        return [*self.messages, *later, *(self.ending or [due])]


class Unusable(DistillError):
    """A well-formed row that nothing can be learnt from. Training counts these and goes on."""

    def __init__(self, place: str, reason: str) -> None:
        super().__init__(f"{place} has {reason}.")
        self.reason = reason


def read_prompts(source: str | Path) -> list[Prompt]:
    """For evaluation, where every row counts."""
    return list(stream(source))


def stream(
    source: str | Path, columns: Columns | None = None, notes: Counter[str] | None = None, limit: int | None = None
) -> Iterator[Prompt]:
    """With `notes`, which is for training, unusable rows are counted there instead of refused."""
    own = {key: [name.strip().lower() for name in names] for key, names in (columns or {}).items()}
    if unknown := [key for key in own if key not in COLUMNS]:
        raise DistillError(f"`data.columns` maps the unknown '{unknown[0]}'. {nearest(unknown[0], COLUMNS)}")
    mapped = {name for names in own.values() for name in names}
    names = {key: own.get(key, []) + [name for name in usual if name not in mapped] for key, usual in COLUMNS.items()}
    known, failure, found = {name for listed in names.values() for name in listed}, None, False
    for place, row in islice(rows(source, known, training=notes is not None), limit):
        filled, present = _lowered(row, place), {name.strip().lower() for name in row}
        values = {key: filled[n] for key, listed in names.items() for n in listed[::-1] if filled.get(n, "") != ""}
        if mapped and not mapped & present and notes is not None:
            notes["rows read without `data.columns`: they have none of them"] += 1
        shapes = [key for key in SHAPES if present.intersection(own.get(key, ()))]  # a mapping decides the shape
        shapes = shapes or [key for key in SHAPES if present.intersection(names[key])]
        beside_another = "messages" in values and any(key in values for key in shapes if key != "messages")
        if beside_another and not isinstance(_unpacked(values["messages"], place), list):  # an id, or a count
            del values["messages"]
        values |= {key: _spoken(values[key], place) for key in ("prompt", "completion") if key in values}
        if "prompt" in filled and "input" not in own:  # it is whole, unlike an instruction
            values.pop("input", None)
        if not shapes and not (present.intersection(names["input"]) and present.intersection(names["completion"])):
            raise DistillError(
                f"{place} needs 'messages', 'prompt' or another known column; it has {', '.join(row)[:200] or 'none'}. "
                "Map yours with `data.columns`, as in {prompt: body}."
            )
        try:
            prompt = _prompt(next((key for key in shapes if key in values), "prompt"), values, place)
            json.dumps([prompt.conversation, prompt.tools], ensure_ascii=False).encode()
        except Unusable as error:
            if notes is None:
                raise
            failure = failure or error
            notes[f"rows dropped: {error.reason}"] += 1
        except UnicodeEncodeError:
            raise DistillError(f"{place} holds half of a Unicode surrogate pair.") from None
        except TypeError as error:
            raise DistillError(f"{place} holds a value that is not text: {error}") from None
        else:
            found = True
            yield prompt
    if not found:
        raise DistillError(f"{source} holds no prompts. {failure or ''}".strip())


def _prompt(shape: str, values: dict[str, Any], place: str) -> Prompt:
    later: list[Any] = []
    category = str(values.get("category") or "all")
    if shape == "tokens":
        return Prompt([_tokens(values, place)], place, category)
    if shape == "text":
        if not (text := _text(values["text"], place)).strip():
            raise Unusable(place, "no text")
        return Prompt([{"role": RAW, "content": text}], place, category)
    if shape == "messages":
        given = _messages(_unpacked(values["messages"], place), "user", place)
    elif shape == "turns":
        turns = _listed(values["turns"], place)
        first, *later = [turns] if not turns or isinstance(turns[0], dict) else turns
        given = _messages(first, "user", place)
    elif isinstance(values.get("prompt"), list):
        given = _messages(values["prompt"], "user", place)
    else:
        asked = "\n\n".join(_text(values[key], place) for key in ("prompt", "input") if key in values)
        history = _unpacked(values.get("history"), place)
        given = []
        for earlier in history if isinstance(history, list) else []:  # messages, or pairs of texts
            pair = earlier if isinstance(earlier, list) else []
            said = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), pair, strict=False)]
            given += _messages(said or [earlier], "user", place)
        given += _messages(asked, "user", place)
    reply = values.get("completion")
    spoken = isinstance(reply, list) and all(isinstance(item, dict) and "role" in item for item in reply)
    if given and given[-1]["role"] != "assistant" and not later and (spoken or isinstance(reply, str | int | float)):
        given += _messages(reply, "assistant", place)
    if given and given[0]["role"] != "system" and (system := _text(values.get("system"), place)):
        given.insert(0, {"role": "system", "content": system})
    if not any(message["role"] == "user" and message["content"].strip() for message in given):
        raise Unusable(place, "no user message to reply to")
    _pair_calls(given)
    end = max(at for at, message in enumerate(given, 1) if message["role"] != "assistant")
    tools = [_tool(tool, place) for tool in _listed(values.get("tools") or [], place)]
    return Prompt(given[:end], place, category, tuple(_text(turn, place) for turn in later), given[end:], tools)


def _pair_calls(messages: list[Message]) -> None:
    """Calls and their results get the ids that they would have in serving, since some templates demand them."""
    unanswered: list[Any] = []
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [call.setdefault("id", f"c{at:05}{number:03}") for number, call in enumerate(calls)]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))


def _messages(value: Any, role: str, place: str) -> list[Message]:
    """A list of messages, or the content of one."""
    if not isinstance(value, list):
        return [{"role": role, "content": _text(value, place)}]
    return [message for item in value for message in _message(_lowered(item, place), place)]


def _message(given: Message, place: str) -> Iterator[Message]:
    """One message in the form that chat templates take, after one for each tool result among its parts."""
    name = given.pop("role", None) or given.pop("from", None)
    if (speaker := str(name).strip().lower()) not in ROLES:
        raise DistillError(f"{place} has a message with the role {str(name)[:60]!r}. {nearest(speaker[:60], ROLES)}")
    content = given.pop("content") if "content" in given else given.pop("value", None)
    calls = _listed(given.pop("tool_calls", None) or given.pop("function_call", None) or [], place)
    thoughts = [_text(given.pop(key), place) for key in REASONING if key in given][:1]
    if speaker in ("function_call", "tool_call"):
        calls, content = _listed(content, place), None
    elif isinstance(content, dict) and "type" not in content:  # a tool's result as an object
        content = json.dumps(content, ensure_ascii=False)
    texts, results = [], []
    for part in content if isinstance(content, list) else [content]:
        part = _lowered(part, place) if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text" if "text" in part else "")).lower()
        value = next((part[key] for key in ("text", "value", "thinking", "content") if key in part), None)
        if kind in REASONING:
            thoughts.append(_text(value, place))
        elif kind in ("tool_call", "tool_use"):
            calls += _listed(value or part, place)
        elif kind == "tool_result":
            results.append({"role": "tool", "content": _text(value, place)})
        elif kind.endswith("text"):
            texts.append(_text(value, place))
        else:
            raise Unusable(place, "content that is not text, such as a picture")
    message = given | {"role": ROLES[speaker], "content": "".join(texts)}
    if any(thoughts):
        message[REASONING[0]] = "".join(thoughts)
    if calls:
        message["tool_calls"] = [_call(call, place) for call in calls]
    yield from results
    if texts or not results:
        yield message


def _call(given: Any, place: str) -> dict[str, Any]:
    call = _lowered(given, place)
    function = _lowered(call.get("function", call), place)
    arguments: Any = next((function[key] for key in ("arguments", "input", "parameters") if function.get(key)), {})
    try:
        arguments = parse_json(arguments, place) if isinstance(arguments, str) else arguments
    except DistillError:  # models do write such calls, and logs keep them
        raise Unusable(place, "a tool call whose arguments are not JSON") from None
    if "name" not in function:
        raise DistillError(f"{place} has a tool call without a name.")
    named = {"id": call["id"]} if "id" in call else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool(given: Any, place: str) -> dict[str, Any]:
    return given if "function" in _lowered(given, place) else {"type": "function", "function": given}


def _tokens(values: dict[str, Any], place: str) -> Message:
    lists = {
        key: _listed(values[key], place) for key in ("tokens", "mask", "labels", "attention_mask") if key in values
    }
    ids = lists["tokens"]
    for key, numbers in lists.items():
        if len(numbers) != len(ids) or not all(isinstance(number, int) for number in numbers):
            raise DistillError(f"{place} needs a whole number for each token in its {key}.")
    mask = lists.get("mask") or [label != -100 for label in lists.get("labels", ids)]
    kept = [at for at, seen in enumerate(lists.get("attention_mask", [1] * len(ids))) if seen]
    if not any(mask[at] for at in kept[1:]):
        raise Unusable(place, "no token to train on")
    return {"role": RAW, "content": "", "ids": [ids[at] for at in kept], "trained": [bool(mask[at]) for at in kept]}


def _unpacked(value: Any, place: str) -> Any:
    """Tables, and many files, hold a list as a string of JSON."""
    return parse_json(value, place) if isinstance(value, str) and re.match(r"\s*\[\s*[\[\]{\"]", value) else value


def _spoken(value: Any, place: str) -> Any:
    """A cell that holds messages as JSON. Any other JSON is the user's text."""
    with suppress(DistillError):
        listed = _unpacked(value, place)
        if (
            isinstance(listed, list)
            and listed
            and all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in listed)
        ):
            return listed
    return value


def _listed(value: Any, place: str) -> list[Any]:
    if isinstance(value, str):
        value = parse_json(value, place) if value.strip() else []
    return list(value) if isinstance(value, list) else [value]


def _text(content: Any, place: str) -> str:
    """Content as a string, a number, absent, or a list of text parts."""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "".join(_text(part["text"], place) for part in content)
    if isinstance(content, list) and all(isinstance(part, str) for part in content):  # passages
        return "\n\n".join(content)
    if not isinstance(content, str | int | float | None):
        raise DistillError(f"{place} has content that is not text: {str(content)[:60]!r}")
    return "" if content is None else str(content)


def _lowered(value: Any, place: str) -> dict[str, Any]:
    """An object with its keys in lower case, and without its nulls."""
    if not isinstance(value, dict):
        raise DistillError(f"{place} holds {str(value)[:60]!r} where a JSON object belongs.")
    return {key.strip().lower(): item for key, item in value.items() if item is not None}
