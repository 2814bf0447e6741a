"""From conversations to the tokens that serving would show the target."""

from typing import Any

from jinja2 import TemplateError

from distill.errors import DistillError

Messages = list[dict[str, Any]]
MARK = "\ue000"  # a private-use character, to find where a template puts the user's words


def prompt_tokens(tokenizer: Any, messages: Messages) -> list[int]:
    """The conversation up to where the reply begins."""
    return _encode(tokenizer, _render(tokenizer, messages))


def open_turn_tokens(tokenizer: Any, words: str) -> list[int]:
    """A conversation that breaks off in the user's first message, after `words`."""
    before, _, _ = _render(tokenizer, [{"role": "user", "content": MARK}]).partition(MARK)
    return _encode(tokenizer, before + words)


def _render(tokenizer: Any, messages: Messages) -> str:
    if not tokenizer.chat_template:  # a base model continues the bare text
        return "\n\n".join(message["content"] for message in messages)
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        raise DistillError(f"The target's chat template refuses this conversation: {error}") from None


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template, verbose=False)
