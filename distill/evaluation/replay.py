"""Accepted length without running the target: one drafter pass over text that the target sampled."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distill.corpus.batches import Batch, micro_batches, possible_anchors
from distill.corpus.states import StateSource
from distill.corpus.store import Example
from distill.drafters.base import Drafter
from distill.evaluation.counters import Counters
from distill.objectives.chunk import Chunk, Columns, Labels
from distill.objectives.fused import chunks
from distill.sampling import Sampler
from distill.settings import DecodingSettings
from distill.target.model import LanguageModel

PASS_TOKENS = 2048


def replay(
    drafter: Drafter,
    target: LanguageModel,
    examples: Sequence[Example],
    source: StateSource,
    sampler: Sampler,
    settings: DecodingSettings,
) -> list[Counters]:
    """Expected counters of each example, under token-wise verification."""
    return [chains[-1] for chains in replay_chains(drafter, target, examples, source, sampler, settings, shorter=False)]


@torch.no_grad()
def replay_chains(
    drafter: Drafter,
    target: LanguageModel,
    examples: Sequence[Example],
    source: StateSource,
    sampler: Sampler,
    settings: DecodingSettings,
    shorter: bool = True,
) -> list[list[Counters]]:
    """The same for chains of 1, 2, … tokens. Each is walked anew: in a shorter one, rounds start at other places."""
    depth, counters = settings.draft_tokens, {}
    columns = Columns(drafter.head.to(target.dtype), target.head, drafter.vocabulary)
    for indices in micro_batches(examples, PASS_TOKENS):
        batch = Batch.of([examples[index] for index in indices], source)
        anchors = batch.mark([possible_anchors(examples[index]) for index in indices])
        anchors &= batch.trained  # a reply's first token comes from the prefill
        survival = torch.zeros(*anchors.shape, depth, device=anchors.device)
        if anchors.any():
            with target.autocast():
                rows = drafter.rows(batch.tokens, batch.states.taps, anchors, depth)
            labels = Labels.of(batch.tokens, batch.trained, batch.states.final, anchors, depth)
            parts = (
                Chunk(rows.part(span).logits(columns.student), labels.part(span), columns, sampler)
                for span in chunks(rows, len(columns.student))
            )
            survival[anchors] = torch.cat([_survival(chunk, sampler, settings.drafts) for chunk in parts])
        for row, index in enumerate(indices):
            reach, marks, tokens = survival[row].double().cumprod(1), anchors[row].tolist(), batch.trained[row].sum()
            lengths = range(1 if shorter else depth, depth + 1)
            counters[index] = [_walk(marks, reach[:, :length].tolist(), int(tokens)) for length in lengths]
    return [counters[index] for index in range(len(examples))]


def _survival(c: Chunk, sampler: Sampler, drafts: str) -> Tensor:
    """[a, D] the chance that the drafted token was the text's, given the text."""
    if drafts == "argmax" or not sampler.temperature:
        chance = (c.logits.max(-1).indices == c.label).float()  # a CPU's `argmax` is 5 times slower in bfloat16
    else:
        q, p = c.at_label(sampler.probs(c.logits)), c.at_label(c.p)
        chance = (q / p.clamp(min=1e-30)).clamp(max=1)
    return chance * c.has_label * c.valid


def _walk(is_anchor: list[bool], reach: list[list[float]], tokens: int) -> Counters:
    """Pushes the chance that a round starts at a position along the text. Rounds start more often at hard places."""
    depth = len(reach[0])
    start = [0.0] * (len(reach) + depth + 1)
    rounds, by_depth = 0.0, [0.0] * depth
    for t in (t for t, anchor in enumerate(is_anchor) if anchor):
        here = start[t] if is_anchor[t - 1] else 1.0
        rounds += here
        at_least = [1.0, *reach[t], 0.0]
        for n in range(depth + 1):
            start[t + n + 1] += here * (at_least[n] - at_least[n + 1])
        by_depth = [total + here * chance for total, chance in zip(by_depth, reach[t], strict=True)]
    return Counters(rounds, by_depth, tokens)
