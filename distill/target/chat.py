"""From conversations to the tokens that serving would show the target."""

from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from distill.errors import DistillError
from distill.settings import TargetSettings

Messages = list[dict[str, Any]]
MARK = "\ue000"  # a private-use character, to find where a template puts the user's words


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    system: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # of the template

    @classmethod
    def of(cls, tokenizer: Any, settings: TargetSettings) -> "Chat":
        return cls(tokenizer, settings.system, settings.template_args)

    def prompt(self, messages: Messages) -> list[int]:
        """The conversation up to where the reply begins."""
        return self._encode(self._render(messages))

    def open_turn(self, words: str) -> list[int]:
        """A conversation that breaks off in the user's first message, after `words`."""
        before, _, _ = self._render([{"role": "user", "content": MARK}]).partition(MARK)
        return self._encode(before + words)

    def _render(self, messages: Messages) -> str:
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        if not self.tokenizer.chat_template:  # a base model continues the bare text
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **self.arguments
            )
        except TemplateError as error:
            raise DistillError(f"The target's chat template refuses this conversation: {error}") from None

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.chat_template, verbose=False)
