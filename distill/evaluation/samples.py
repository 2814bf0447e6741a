"""A few replies, cut into the pieces that the drafter and the target wrote."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from distill.corpus.reader import Prompt
from distill.decoding.loop import Decoder, Reply
from distill.evaluation.live import Talk
from distill.evaluation.suites import known_suite, load_suite, spread
from distill.sampling import Chance
from distill.settings import EvalSettings
from distill.target.loading import Target

SAMPLES, SHOWN_ROUNDS, SHOWN_CHARACTERS = 4, 100, 500
BUNDLED = 3  # one of each category


def may_quote(target: Target, settings: EvalSettings) -> bool:
    """Reports get shared. A reply can repeat its prompt and the system prompt, so both must be public."""
    return settings.quote or bool(known_suite(settings.prompts) and not target.chat.system)


def bundled_samples(decoder: Decoder, target: Target, limit: int, seed: int) -> list[dict[str, Any]]:
    """Replies that owe nothing to the user's text. They count towards no figure."""
    prompts, chat = load_suite(EvalSettings(limit=BUNDLED)), replace(target.chat, system=None)
    encoded = [chat.prompt(prompt.messages)[-target.position_limit // 2 :] for prompt in prompts]
    replies = decoder.generate(encoded, limit, Chance(seed, target.device))
    return samples(target, prompts, [[reply] for reply in replies])


def samples(target: Target, prompts: Sequence[Prompt], talks: Sequence[Talk]) -> list[dict[str, Any]]:
    """Chosen by their place in the suite, not by how well they went."""
    shown, pairs = [], list(zip(prompts, talks, strict=True))
    of_each_category = list({prompt.category: (prompt, talk) for prompt, talk in pairs}.values())
    for prompt, (reply, *_) in spread(of_each_category if len(of_each_category) > 1 else pairs, SAMPLES):
        asked = prompt.messages[-1]["content"] or target.text(reply.prompt)  # it may be given as token ids
        shown.append(
            {
                "category": prompt.category,
                "prompt": asked[:SHOWN_CHARACTERS] + "…" * (len(asked) > SHOWN_CHARACTERS),
                "accepted_length": 1 + sum(reply.accepted) / (len(reply.accepted) or 1),
                "pieces": [[kind, text] for kind, text in _pieces(target, reply) if text],
                "cut": len(reply.accepted) > SHOWN_ROUNDS or reply.finish_reason == "length",
            }
        )
    return shown


def _pieces(target: Target, reply: Reply) -> Iterator[tuple[str, str]]:
    """Without those that were `rejected`, they add up to the reply's text."""
    said, end = "", 0

    def following(tokens: list[int]) -> str:
        # Decoded with all that precedes them: spaces depend on it, and a character may span tokens.
        text = target.text(reply.tokens[:end] + tokens)
        return (text if end >= len(reply.tokens) else text.rstrip("\ufffd"))[len(said) :]

    rejected = reply.rejected or [[]] * len(reply.accepted)  # plain decoding rejects nothing
    for accepted, turned_down in [(0, []), *zip(reply.accepted[:SHOWN_ROUNDS], rejected, strict=False)]:
        end += accepted
        yield "accepted", (text := following([]))
        said += text
        yield "rejected", following(turned_down[:1])  # the rest of the draft only falls with it
        end += 1
        yield "target", (text := following([]))
        said += text
