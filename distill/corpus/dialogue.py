"""From a conversation to examples, in which each reply is trained on once, after the prompt that serving shows."""

from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field
from itertools import groupby

from distill.corpus.messages import Message
from distill.corpus.reader import RAW, Prompt
from distill.errors import DistillError
from distill.target.chat import Chat, Refused

Turns = Generator[tuple[list[int], list[int]], list[int], None]  # yields a prompt and its given reply; takes the reply
TOKEN_CHARACTERS = 100  # more than any text averages, so what lies beyond is cut before it is tokenised
NO_REPLY = "replies not given, which only the target can write"


@dataclass
class Dialogue:
    """Takes the replies of one conversation, turn by turn. `asking` is the prompt that waits for one."""

    chat: Chat
    source: Prompt
    max_length: int
    notes: Counter[str]  # what was dropped or cut, by reason
    stop_tokens: set[int] | None = None  # of the target, which then writes the replies; None keeps the given ones
    examples: list[tuple[list[int], list[bool]]] = field(default_factory=list)  # tokens, and which are trained on

    def __post_init__(self) -> None:
        first = self.source.messages[0]
        plain = first["role"] == RAW or (self.source.is_line and not self.chat.tokenizer.chat_template)
        self._turns = self._raw(first) if plain else self._chat()
        self._advance(None)
        while self.asking and self.stop_tokens is None:
            room = self.max_length - len(self.asking)
            if len(self._given) > room:
                self.notes["replies cut at `data.max_length`"] += 1
            self.answer(self._given[:room])

    def answer(self, reply: list[int]) -> None:
        """The reply extends the last example, unless the template has rewritten earlier turns."""
        tokens, trained = self.examples[-1] if self.examples else ([], [])
        if tokens and self.asking[: len(tokens)] == tokens:
            self.examples.pop()
        else:
            trained = []
        trained += [False] * (len(self.asking) - len(trained)) + [True] * len(reply)
        self.examples.append((self.asking + reply, trained))
        self._advance(reply)

    def _advance(self, reply: list[int] | None) -> None:
        self.asking: list[int] = []
        try:
            prompt, self._given = self._turns.send(reply)  # type: ignore[arg-type]
        except StopIteration:
            return
        except Refused as error:
            self.notes[f"conversations {'ended early' if self.examples else 'dropped'}: {error}"] += 1
            return
        if 0 < len(prompt) < self.max_length:
            self.asking = prompt
        else:
            what = "conversations ended early" if self.examples else "prompts dropped"
            self.notes[f"{what}: {'too long for `data.max_length`' if prompt else 'no tokens'}"] += 1

    def _chat(self) -> Turns:
        chat, tools, most = self.chat, self.source.tools, TOKEN_CHARACTERS * self.max_length
        messages = [message | {"content": message["content"][:most]} for message in self.source.conversation]
        for name in chat.ignored(messages, tools):
            self.notes[f"conversations without their {name}: the chat template has no place for that"] += 1
        asked = False
        for at, message in enumerate(messages):
            asked |= message["role"] == "user"
            if message["role"] != "assistant" or not asked or message.get("weight") == 0:
                continue
            if self.stop_tokens is None:
                if message["content"].strip() or {"tool_calls", "reasoning_content"} & set(message):
                    yield chat.turn(messages[:at], message, tools)
                else:
                    self.notes[NO_REPLY] += 1
            elif messages[at - 1]["role"] != "assistant":
                reply = yield chat.prompt(messages[:at], tools), []
                # A tool's result answers the given call and no other, so that call stays in the history.
                if at + 1 < len(messages) and messages[at + 1]["role"] != "tool":
                    messages[at] = chat.said(reply, self.stop_tokens)

    def _raw(self, message: Message) -> Turns:
        """Each run of trained tokens is a reply. Without a mask, the target writes on from the middle."""
        tokenizer = self.chat.tokenizer
        if not (ids := message.get("ids")):
            ids = tokenizer.encode(message["content"][: TOKEN_CHARACTERS * self.max_length], verbose=False)
            ids += [tokenizer.eos_token_id] if tokenizer.eos_token_id not in (None, *ids[-1:]) else []
        if not 0 <= min(ids) <= max(ids) < len(tokenizer):
            raise DistillError(f"{self.source.place} has token ids outside the target's 0 to {len(tokenizer) - 1:,}.")
        trained = [False, *message.get("trained", [True] * len(ids))[1:]]  # nothing predicts the first token
        if self.stop_tokens is not None and all(trained[1:]):
            yield ids[: max(1, min(len(ids), self.max_length) // 2)], []
            return
        tokens: list[int] = []
        for is_reply, run in groupby(zip(ids, trained, strict=True), lambda pair: pair[1]):
            span = [token for token, _ in run]
            tokens = tokens + ((yield tokens, span) if is_reply else span)
