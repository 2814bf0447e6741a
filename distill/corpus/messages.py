"""From messages as OpenAI, Anthropic or ShareGPT write them to the form that chat templates take."""

import json
import math
from collections.abc import Iterator
from typing import Any

from distill.corpus.rows import BadRow, parse_json
from distill.errors import nearest

Message = dict[str, Any]
CALLERS = ("function_call", "tool_call")  # roles whose content is a call
SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", *CALLERS),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
ROLES = {name: role for role, names in SPEAKERS.items() for name in names}
REASONING = ("reasoning_content", "reasoning", "thinking")


class Unusable(BadRow):
    """A well-formed row that nothing can be learnt from. Training counts these and goes on."""


def to_messages(value: Any, role: str = "user") -> list[Message]:
    """A list of messages, or the content of one."""
    if not isinstance(value, list):
        return [{"role": role, "content": to_text(value)}]
    return [message for item in value for message in _message(to_object(item))]


def to_tools(value: Any) -> list[dict[str, Any]]:
    return [x if "function" in to_object(x) else {"type": "function", "function": x} for x in to_list(value)]


def pair_calls(messages: list[Message]) -> None:
    """Calls and their results get the ids that they would have in serving, since some templates demand them."""
    unanswered: list[Any] = []
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [call.setdefault("id", f"c{at:05}{number:03}") for number, call in enumerate(calls)]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))


def _message(given: Message) -> Iterator[Message]:
    """One message, after one for each tool result among its parts."""
    name = given.pop("role", None) or given.pop("from", None)
    if (speaker := str(name).strip().lower()) not in ROLES:
        raise BadRow(f"has a message with the role {str(name)[:60]!r}. {nearest(speaker[:60], ROLES)}")
    content = given.pop("content") if "content" in given else given.pop("value", None)
    calls = to_list(given.pop("tool_calls", None) or given.pop("function_call", None) or [])
    thoughts = [to_text(given.pop(key)) for key in REASONING if key in given][:1]
    if speaker in CALLERS:
        calls, content = to_list(content), None
    elif isinstance(content, dict) and "type" not in content:  # a tool's result as an object
        content = json.dumps(content, ensure_ascii=False, default=to_text)
    texts, results = [], []
    for part in content if isinstance(content, list) else [content]:
        part = to_object(part) if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text" if "text" in part else "")).lower()
        value = next((part[key] for key in ("text", "value", "thinking", "content") if key in part), None)
        if kind in REASONING:
            thoughts.append(to_text(value))
        elif kind in ("tool_call", "tool_use"):
            calls += to_list(value or part)
        elif kind == "tool_result":
            results.append({"role": "tool", "content": to_text(value)})
        elif kind.endswith("text"):
            texts.append(to_text(value))
        else:
            raise Unusable("content that is not text, such as a picture")
    message = given | {"role": ROLES[speaker], "content": "".join(texts)}
    if any(thoughts):
        message["reasoning_content"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = [_call(to_object(call)) for call in calls]
    yield from results
    if texts or not results:
        yield message


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = to_object(call.get("function", call))
    arguments: Any = next((function[key] for key in ("arguments", "input", "parameters") if function.get(key)), {})
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except BadRow:  # models do write such calls, and logs keep them
        raise Unusable("a tool call whose arguments are not JSON") from None
    if "name" not in function:
        raise BadRow("has a tool call without a name.")
    named = {"id": call["id"]} if "id" in call else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def to_list(value: Any) -> list[Any]:
    """A list, one as a string of JSON, or its only item."""
    if isinstance(value, str):
        value = parse_json(value) if value.strip() else []
    return list(value) if isinstance(value, list) else [value]


def to_text(content: Any) -> str:
    """A string, a number, nothing, or a list of text parts."""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "".join(to_text(part["text"]) for part in content)
    if isinstance(content, list) and all(isinstance(part, str) for part in content):  # passages
        return "\n\n".join(content)
    if not isinstance(content, str | int | float | None):
        raise BadRow(f"has content that is not text: {str(content)[:60]!r}")
    return "" if _missing(content) else str(content)


def to_object(value: Any) -> dict[str, Any]:
    """With its keys in lower case, and without its missing values."""
    if not isinstance(value, dict):
        raise BadRow(f"holds {str(value)[:60]!r} where a JSON object belongs.")
    return {key.strip().lower(): item for key, item in value.items() if not _missing(item)}


def _missing(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))
