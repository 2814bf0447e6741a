"""Accepted length, measured by really decoding."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from distill import ranks
from distill.console import progress
from distill.corpus.dialogue import Dialogue
from distill.corpus.reader import RAW, Prompt
from distill.decoding.loop import Decoder, Reply
from distill.errors import DistillError
from distill.evaluation.counters import Counters, summarise
from distill.files import digest
from distill.sampling import Chance
from distill.target.loading import Target

R = TypeVar("R", bound=Reply)
Talk = list[Reply]  # the replies to one prompt's turns
SHORT_CONTEXT = 64  # tokens; the spans of context length double from here


def encode(target: Target, prompt: Prompt) -> list[int]:
    """The tokens before the reply that follows `prompt.messages`."""
    if prompt.messages[0]["role"] == RAW:
        if tokens := Dialogue(target.chat, prompt, target.position_limit, Counter(), set()).asking:
            return tokens
        raise DistillError(f"{prompt.place} is too long for the target.")
    try:
        return target.chat.prompt(prompt.messages, prompt.tools)
    except DistillError as error:
        raise DistillError(f"{prompt.place}: {error}") from None


def first_turns(target: Target, prompts: Sequence[Prompt]) -> list[list[int]]:
    encoded = [encode(target, prompt) for prompt in prompts]
    for prompt, tokens in zip(prompts, encoded, strict=True):
        if len(tokens) >= target.position_limit:
            raise DistillError(
                f"{prompt.place} has {len(tokens):,} tokens; the target takes {target.position_limit:,}."
            )
    return encoded


def take_turns(
    write: Callable[[list[list[int]]], Iterable[R]], target: Target, prompts: Sequence[Prompt]
) -> list[list[R]]:
    """Each prompt's replies from `write`. Later turns follow its own earlier replies, while they fit the context."""
    replies: list[list[R]] = [[] for _ in prompts]
    pending, encoded = dict(enumerate(prompts)), first_turns(target, prompts)
    total, finished = sum(1 + len(prompt.later_turns) for prompt in prompts), 0
    with progress("Evaluating") as update:
        while pending:
            owners, following = list(pending), {}
            for reply in filter(lambda reply: reply.finish_reason, write(encoded)):
                owner, finished = owners[reply.index], finished + 1
                replies[owner].append(reply)
                update(finished / total, f"{finished} of {total} replies")
                if (prompt := pending[owner]).later_turns:
                    said = target.chat.said(reply.tokens, target.stop_tokens)
                    messages = [*prompt.messages, said, {"role": "user", "content": prompt.later_turns[0]}]
                    following[owner] = replace(prompt, messages=messages, later_turns=prompt.later_turns[1:])
            tokens = {owner: encode(target, prompt) for owner, prompt in following.items()}
            pending = {owner: following[owner] for owner in tokens if len(tokens[owner]) < target.position_limit}
            encoded = [tokens[owner] for owner in pending]
    return replies


def converse(decoder: Decoder, target: Target, prompts: Sequence[Prompt], limit: int, seed: int) -> list[Talk]:
    return take_turns(partial(decoder.stream, limit=limit, chance=Chance(seed, target.device)), target, prompts)


def converse_on_all_ranks(
    decoder: Decoder, target: Target, prompts: Sequence[Prompt], limit: int, seed: int
) -> list[Talk]:
    """Each process decodes its share of the prompts, and gets the replies to all."""
    rank, size = ranks.rank(), ranks.size()
    shares = ranks.gather(converse(decoder, target, prompts[rank::size], limit, digest(seed, rank) if rank else seed))
    return [shares[index % size][index // size] for index in range(len(prompts))]


def measure(decoder: Decoder, target: Target, prompts: Sequence[Prompt], limit: int, seed: int) -> dict[str, Any]:
    return figures(converse_on_all_ranks(decoder, target, prompts, limit, seed), prompts, decoder.settings.draft_tokens)


def figures(talks: Sequence[Talk], prompts: Sequence[Prompt], depth: int) -> dict[str, Any]:
    """Accepted length overall, by category, and by the length of the context in which a round began."""
    counters, by_category, by_context = [], defaultdict(list), defaultdict(list)
    for prompt, talk in zip(prompts, talks, strict=True):
        accepted = [count for reply in talk for count in reply.accepted]
        counters.append(Counters.of(accepted, depth, sum(len(reply.tokens) for reply in talk)))
        by_category[prompt.category].append(counters[-1])
        for span, counts in _by_context(talk).items():
            by_context[span].append(Counters.of(counts, depth, len(counts) + sum(counts)))
    return summarise(counters) | {
        "categories": {name: summarise(group) for name, group in by_category.items()},
        "contexts": {f"{low}-{high}": summarise(by_context[low, high]) for low, high in sorted(by_context)},
    }


def _by_context(talk: Talk) -> dict[tuple[int, int], list[int]]:
    spans = defaultdict(list)
    for reply in talk:
        length = len(reply.prompt) + 1
        for count in reply.accepted:
            high = max(SHORT_CONTEXT, 1 << (length - 1).bit_length())
            spans[high // 2 + 1 if high > SHORT_CONTEXT else 1, high].append(count)
            length += count + 1
    return spans
