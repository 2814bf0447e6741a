"""Prompt files: JSON Lines with `messages`, `prompt` or `turns` in each row."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from distill.errors import DistillError, nearest

LINE_LIMIT = 16 << 20  # characters
ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, Any]]  # up to the reply that the target is to write
    place: str  # file and line, for messages
    category: str = "all"
    later_turns: tuple[str, ...] = ()


def read_prompts(path: Path) -> list[Prompt]:
    if not path.is_file():
        raise DistillError(f"There is no prompt file '{path}'.")
    prompts = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, LINE_LIMIT + 1), ""), 1):
                if line.strip():
                    prompts.append(_parse(line, f"{path}, line {number}"))
    except UnicodeDecodeError:
        raise DistillError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not prompts:
        raise DistillError(f"{path} holds no prompts.")
    return prompts


def _parse(line: str, place: str) -> Prompt:
    if len(line) > LINE_LIMIT:
        raise DistillError(f"{place} is longer than the limit of {LINE_LIMIT:,} characters.")
    try:
        row = _lowered(json.loads(line), place)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply, or a number is too long")
        raise DistillError(f"{place} is not JSON ({cause}). Each line must hold one whole JSON object.") from None
    later: list[Any] = []
    if row.get("messages") is not None:
        given = row["messages"]
    elif row.get("prompt") is not None:
        given = row["prompt"]
    elif isinstance(row.get("turns"), list) and row["turns"]:
        given, *later = row["turns"]
    else:
        filled = ", ".join(key for key, value in row.items() if value)
        raise DistillError(f"{place} needs 'messages', 'prompt' or 'turns'; it has {filled or 'no values'}.")
    listed = given if isinstance(given, list) else [{"role": "user", "content": given}]
    messages = [_message(message, place) for message in listed]
    while messages and messages[-1]["role"] == "assistant":  # the target writes the reply anew
        messages.pop()
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise DistillError(f"{place} has no user message to reply to.")
    return Prompt(messages, place, str(row.get("category") or "all"), tuple(_text(turn, place) for turn in later))


def _message(value: Any, place: str) -> dict[str, Any]:
    message = _lowered(value, place)
    role = str(message.get("role")).strip().lower()
    if role not in ROLES:
        raise DistillError(f"{place} has a message with the role {message.get('role')!r}. {nearest(role, ROLES)}")
    return message | {"role": role, "content": _text(message.get("content"), place)}


def _text(content: Any, place: str) -> str:
    """Content as a string, absent, or a list of text parts."""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "".join(_text(part["text"], place) for part in content)
    if not isinstance(content, str | None):
        raise DistillError(f"{place} has content that is not text: {str(content)[:60]}")
    try:
        return (content or "").encode().decode()
    except UnicodeEncodeError:
        raise DistillError(f"{place} holds half of a Unicode surrogate pair.") from None


def _lowered(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise DistillError(f"{place} holds {str(value)[:60]!r} where a JSON object belongs.")
    return {key.strip().lower(): item for key, item in value.items()}
