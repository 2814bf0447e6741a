"""From conversations to the tokens that serving would show the target. All is learnt from its own template."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from itertools import takewhile
from typing import Any

from distill.console import say
from distill.errors import DistillError
from distill.settings import TargetSettings

Message = dict[str, Any]
Messages = list[Message]
Tools = Sequence[dict[str, Any]]
MARK, THOUGHT = "\ue000", "\ue001"  # private-use characters, to find where a template puts things
USER, REPLY = {"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}
CALLS = [{"id": "call00001", "type": "function", "function": {"name": "zq_probe", "arguments": {}}}]
CALL = {"role": "assistant", "content": "", "tool_calls": CALLS}
OURS = (
    "chat_template",
    "conversation",
    "messages",
    "tools",
    "tokenize",
    "add_generation_prompt",
    "continue_final_message",
)


class Refused(DistillError):
    """The template cannot render this conversation."""


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    system: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # of the template

    @classmethod
    def of(cls, tokenizer: Any, settings: TargetSettings) -> "Chat":
        words = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        for name in settings.template_args:
            if name in OURS:
                raise DistillError(
                    f"`target.template_args` cannot set '{name}', which the target or the data supplies."
                )
            if name not in words:
                if meant := get_close_matches(name, words, n=1, cutoff=0.85):
                    raise DistillError(f"The chat template has no argument '{name}'. Is '{meant[0]}' meant?")
                say(f"The target's chat template does not use '{name}' of `target.template_args`.")
        return cls(tokenizer, settings.system, settings.template_args)

    def prompt(self, messages: Messages, tools: Tools = ()) -> list[int]:
        """The conversation up to where the reply begins."""
        return self._encode(self._render(messages, tools))

    def open_turn(self, words: str) -> list[int]:
        """A conversation that breaks off in the user's first message, after `words`."""
        before, _, _ = self._render([{"role": "user", "content": MARK}]).partition(MARK)
        return self._encode(before + words)

    def turn(self, messages: Messages, reply: Message, tools: Tools = ()) -> tuple[list[int], list[int]]:
        """The prompt, and the tokens that the target would write after it to give `reply` and end its turn."""
        before = self._render(messages, tools)
        words = self._words(before, messages, reply, tools)
        prompt, whole = self._encode(before), self._encode(before + words)
        if whole[: len(prompt)] == prompt:
            return prompt, whole[len(prompt) :]
        return prompt, self.tokens(words)  # a token would straddle the boundary, which serving never lets it

    def tokens(self, words: str) -> list[int]:
        return self.tokenizer.encode(words, add_special_tokens=False, verbose=False)

    def said(self, tokens: list[int], stop_tokens: set[int]) -> Message:
        """A reply of the target's, as a message for the turns that follow."""
        words = tokens[:-1] if tokens[-1] in stop_tokens else tokens
        text = self.tokenizer.decode(words, clean_up_tokenization_spaces=False)
        message = self._separated({"role": "assistant", "content": text})
        return {key: self._special.sub("", value) for key, value in message.items()}

    def ignored(self, messages: Messages, tools: Tools) -> list[str]:
        """What this conversation has, and the template has no place for."""
        reasons = any("reasoning_content" in message for message in messages)
        lost = {"tool definitions": tools and not self._shows_tools, "reasoning": reasons and not self._thinking}
        return [name for name, is_lost in lost.items() if is_lost]

    def _words(self, before: str, messages: Messages, reply: Message, tools: Tools) -> str:
        """The reply is rendered as the last message, where templates keep its thinking."""
        end, trailing = self.ending
        if not self.tokenizer.chat_template:
            return self._shown(reply)["content"] + end
        direct = {key: value for key, value in self._separated(reply).items() if key != "reasoning_content"}
        for message in (reply, direct):  # with thinking switched off, only the second follows the prompt
            if (text := self._render([*messages, message], tools, prompting=False)).startswith(before):
                break
        else:  # the template writes a prompt in another way than a finished conversation
            marked = self._render([*messages, REPLY], tools, prompting=False).partition(MARK)[0]
            if "tool_calls" not in reply:
                opened = before[_shared(before, marked) :]  # `<think>`, say
                return reply["content"].removeprefix(opened) + end
            before = re.sub(r"[<\[][^<>\[\]\s]*\Z", "", text[: _shared(marked, text)])  # not half of a tag
        return text[len(before) :].removesuffix(trailing) if trailing is not None else text[len(before) :] + end

    @cached_property
    def ending(self) -> tuple[str, str | None]:
        """What the target writes to end a turn, and what the template adds to it: None if it omits the end itself."""
        if self.tokenizer.chat_template:
            after = self._render([USER, REPLY], prompting=False).partition(MARK)[2]
            added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]
            unbroken = re.match(rf"\S*?{re.escape(self.tokenizer.eos_token or MARK)}", after)  # may close other tags
            if end := unbroken or self._special.search(after) or _any_of(added).search(after):
                return after[: end.end()], after[end.end() :]
            if end := self._special.match(self._render([USER, REPLY, USER]).partition(MARK)[2]):
                return end[0], None  # the next speaker's token ends the turn
        return self.tokenizer.eos_token or "", None

    @cached_property
    def _thinking(self) -> tuple[str, str] | None:
        """The text before and after a reply's reasoning, if the template shows any."""
        before = self._probe([USER])
        text = self._probe([USER, REPLY | {"reasoning_content": THOUGHT}], prompting=False)
        found = re.search(f"{THOUGHT}(.*){MARK}", text, re.DOTALL)
        if not found or not found[1].strip():
            return None
        return text[_shared(before, text) : found.start()].strip(), found[1].strip()

    @cached_property
    def _shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": "zq_probe", "description": "?", "parameters": parameters}}
        return "zq_probe" in self._probe([USER], [tool])

    @cached_property
    def _shows_calls(self) -> bool:
        text = self._probe([USER, CALL], prompting=False)
        return not text or "zq_probe" in text

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return _any_of([token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special])

    def _separated(self, message: Message) -> Message:
        """Moves reasoning that stands in the content to its own key."""
        if not self._thinking or self._thinking[1] not in message["content"]:
            return message
        thought, _, content = message["content"].partition(self._thinking[1])
        thought = thought.strip().removeprefix(self._thinking[0]).strip()
        return message | {"reasoning_content": thought, "content": content.lstrip()}

    def _shown(self, message: Message) -> Message:
        """Templates differ in the key of reasoning. One that knows no tool calls gets them as text."""
        if thought := message.get("reasoning_content"):
            message = message | {"reasoning": thought, "thinking": thought}
        if message.get("tool_calls") and message is not CALL and not self._shows_calls:
            calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
            message = message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
        return message

    def _probe(self, messages: Messages, tools: Tools = (), prompting: bool = True) -> str:
        try:
            return self._render(messages, tools, prompting)
        except Refused:
            return ""

    def _render(self, messages: Messages, tools: Tools = (), prompting: bool = True) -> str:
        if self.system and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self.system}, *messages]
        messages = [self._shown(message) for message in messages]
        if not self.tokenizer.chat_template:  # a base model continues the bare text
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=list(tools) or None, add_generation_prompt=prompting, tokenize=False, **self.arguments
            )
        except Exception as error:  # a template is a program, and fails like one
            raise Refused(f"The target's chat template refuses this conversation: {str(error)[:200]}") from None

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.chat_template, verbose=False)


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _shared(one: str, other: str) -> int:
    """The length of the start that two texts have in common."""
    return sum(takewhile(bool, map(str.__eq__, one, other)))
