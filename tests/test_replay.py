"""Replayed accepted length against the live decoder's."""

from itertools import product

import pytest
import tiny
import torch
from enumeration import outcomes
from test_lossless import chance_of

from distill.corpus.states import OnlineStates
from distill.corpus.store import Example
from distill.decoding.loop import Decoder
from distill.evaluation.counters import Counters, summarise
from distill.evaluation.replay import replay
from distill.sampling import Sampler
from distill.settings import DecodingSettings


def live_and_replayed(drafter, target, sampler, settings, count, limit):
    decoder = Decoder(target, sampler, {3}, drafter, settings, batch_size=64)
    replies = decoder.generate(tiny.prompts(count, len(target.head)), limit, tiny.chance())
    examples = [Example.of(reply.prompt, reply.tokens) for reply in replies]
    live = [Counters.of(reply.accepted, settings.draft_tokens, len(reply.tokens)) for reply in replies]
    return live, replay(drafter, target, examples, OnlineStates(target, drafter.taps), sampler, settings)


@pytest.mark.parametrize("temperature", [0.0, 0.7])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_argmax_drafts_replay_exactly_on_the_same_text(family, temperature):
    target = tiny.target(vocab_size=6)
    drafter = tiny.drafter(family, target, vocabulary=5 if family == "eagle3" else None, noise=0.3)
    live, replayed = live_and_replayed(drafter, target, Sampler(temperature), DecodingSettings(), 24, 25)
    assert replayed == live
    assert summarise(live)["acceptance_by_depth"][1] > 0


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampled_drafts_replay_within_the_interval(family):
    target, settings = tiny.target(vocab_size=12), DecodingSettings(drafts="sampled", verification="token")
    drafter = tiny.drafter(family, target, vocabulary=9 if family == "dspark" else None, noise=0.3)
    live, replayed = map(summarise, live_and_replayed(drafter, target, Sampler(2.0, top_k=8), settings, 200, 24))
    low, high = live["accepted_length_ci"]
    assert 1.1 < low < replayed["accepted_length"] < high


def test_replay_of_sampled_drafts_is_unbiased_by_enumeration():
    target, uncached, prompt, sampler = tiny.target(vocab_size=2), tiny.model(vocab_size=2), [1, 0, 1], Sampler(4.0)
    drafter = tiny.drafter("eagle3", target, start="random")
    settings = DecodingSettings(draft_tokens=2, drafts="sampled", verification="token")
    decoder = Decoder(target, sampler, set(), drafter, settings)
    live = outcomes(lambda chance: tuple(decoder.generate([prompt], 3, chance)[0].accepted))
    texts = list(product(range(2), repeat=3))
    with torch.no_grad():
        shares = [chance_of(t, lambda y: uncached(torch.tensor([[*prompt, *y]])).logits[0, -1], sampler) for t in texts]
    examples = [Example.of(prompt, list(text)) for text in texts]
    replayed = list(
        zip(
            shares,
            replay(drafter, target, examples, OnlineStates(target, drafter.taps), sampler, settings),
            strict=True,
        )
    )
    assert sum(s * c.rounds for s, c in replayed) == pytest.approx(sum(s * len(a) for a, s in live.items()), abs=1e-5)
    assert sum(s * sum(c.by_depth) for s, c in replayed) == pytest.approx(
        sum(s * sum(a) for a, s in live.items()), abs=1e-5
    )
