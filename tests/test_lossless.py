"""The output distribution is the target's, by exact enumeration through the real code."""

from collections import defaultdict
from itertools import product

import pytest
import tiny
import torch
from enumeration import Table, outcomes
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from distill.decoding.loop import Decoder
from distill.decoding.verify import verify
from distill.drafters.ngram import Ngram
from distill.drafters.session import Draft
from distill.drafters.standalone import Standalone
from distill.sampling import Sampler
from distill.settings import DecodingSettings

SAMPLERS = [Sampler(1.0), Sampler(0.7, top_k=2), Sampler(1.3, top_p=0.8)]


def reference_probs(logits, sampler):
    warpers = (
        TemperatureLogitsWarper(sampler.temperature),
        TopKLogitsWarper(sampler.top_k or 99),
        TopPLogitsWarper(sampler.top_p),
    )
    logits = logits[None]
    for warper in warpers:
        logits = warper(None, logits)
    return logits[0].softmax(-1).tolist()


def one_round(p, q, sampler, rule, depth, cut=lambda tokens: False, draft_sampler=None):
    """The distribution of the tokens that one round emits."""

    def run(chance):
        tokens, drawn_from = [], []
        for _ in range(depth):
            drawn_from.append((draft_sampler or sampler).probs(q(tokens)))
            tokens.append(int(q(tokens).argmax() if rule == "argmax" else chance.draw(drawn_from[-1][None])))
        count = next((i for i in range(depth) if cut(tokens[:i])), depth)
        probabilities = None if rule == "argmax" else torch.stack(drawn_from)[None]
        draft = Draft(torch.tensor([tokens]), torch.tensor([count]), probabilities)
        kept, following = verify(p.after_each(tokens)[None], draft, sampler, chance, rule)
        return (*tokens[: int(kept)], int(following))

    return outcomes(run)


def chance_of(tokens, logits_after, sampler, start=0):
    probability = 1.0
    for i in range(start, len(tokens)):
        probability *= reference_probs(logits_after(tokens[:i]), sampler)[tokens[i]]
    return probability


@pytest.mark.parametrize("cut", [lambda tokens: False, lambda tokens: tokens[-1:] == [1]], ids=["whole", "cut short"])
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("rule", ["token", "block", "argmax"])
def test_a_round_followed_by_the_target_is_the_target(rule, sampler, cut):
    p, q, total = Table(0), Table(1), defaultdict(float)
    for emitted, probability in one_round(p, q, sampler, rule, 3, cut).items():
        for rest in product(range(3), repeat=4 - len(emitted)):
            total[emitted + rest] += probability * chance_of(emitted + rest, p, sampler, len(emitted))
    for text in product(range(3), repeat=4):
        assert total[text] == pytest.approx(chance_of(text, p, sampler), abs=1e-6)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_tree_followed_by_the_target_is_the_target(sampler):
    p, total = Table(0), defaultdict(float)
    nodes = [(), (1,), (0,), (1, 2), (0, 0), (1, 1), (1, 2, 0), (2,)]  # the last is padding
    parents = torch.tensor([[nodes.index(node[:-1]) for node in nodes[1:]]])
    draft = Draft(torch.tensor([[node[-1] for node in nodes[1:]]]), torch.tensor([6]), parents=parents)

    def run(chance):
        last, following = verify(torch.stack([p(node) for node in nodes])[None], draft, sampler, chance, "token", 3)
        assert last < 7
        return (*nodes[int(last)], int(following))

    for emitted, probability in outcomes(run).items():
        for rest in product(range(3), repeat=4 - len(emitted)):
            total[emitted + rest] += probability * chance_of(emitted + rest, p, sampler, len(emitted))
    for text in product(range(3), repeat=4):
        assert total[text] == pytest.approx(chance_of(text, p, sampler), abs=1e-6)


def test_block_verification_accepts_more_than_token_wise():
    def mean(rule):
        return sum(len(text) * share for text, share in one_round(Table(2), Table(3), Sampler(2.0), rule, 3).items())

    assert mean("block") > mean("token") + 0.01


@pytest.mark.parametrize("rule", ["token", "block"])
def test_top_k_on_both_sides_gives_the_truncated_target(rule):
    p, q = Table(0), Table(0)
    p.logits[:], q.logits[:] = torch.tensor([0.5, 0.3, 0.2]).log(), torch.tensor([0.6, 0.3, 0.1]).log()
    emitted = one_round(p, q, Sampler(top_k=2), rule, 2)
    first = [sum(share for text, share in emitted.items() if text[0] == token) for token in range(3)]
    assert first == pytest.approx([0.625, 0.375, 0])


@pytest.mark.parametrize(
    ("name", "shape", "sampler"),
    [
        ("standalone", {"drafts": "sampled", "verification": "token"}, Sampler(3.0, top_k=2)),
        ("standalone", {"drafts": "sampled"}, Sampler(3.0, top_p=0.6)),
        ("standalone", {"drafts": "sampled", "confidence": 0.33}, Sampler(3.0, top_k=2)),
        ("standalone", {"tree_nodes": 4}, Sampler(3.0)),
        ("eagle3", {"drafts": "sampled"}, Sampler(3.0, top_k=2)),
        ("eagle3", {"tree_nodes": 5}, Sampler(3.0, top_k=2)),
        ("dspark", {"drafts": "sampled", "verification": "token"}, Sampler(3.0, top_k=2)),
        ("dspark", {"drafts": "sampled", "confidence": 0.3}, Sampler(3.0, top_k=2)),
        ("dspark", {"tree_nodes": 6, "lookup": False, "confidence": 0.1}, Sampler(3.0)),
        ("dflash", {}, Sampler(3.0, top_p=0.6)),
        ("ngram", {}, Sampler(3.0)),
    ],
)
def test_the_whole_decoder_on_a_real_model(name, shape, sampler):
    target, uncached, prompt = tiny.target(vocab_size=3), tiny.model(vocab_size=3), [2, 0, 1, 2, 0]
    if name == "standalone":
        drafter = Standalone(tiny.model(seed=5, vocab_size=3, num_hidden_layers=1), target)
    else:
        drafter = (
            Ngram()
            if name == "ngram"
            else tiny.drafter(name, target, 2, 2 if name == "eagle3" else None, start="random")
        )
    decoder = Decoder(target, sampler, set(), drafter, DecodingSettings(draft_tokens=2, **shape))
    found = outcomes(lambda chance: tuple(decoder.generate([prompt], 3, chance)[0].tokens))

    @torch.no_grad()
    def logits_after(tokens):
        return uncached(torch.tensor([[*prompt, *tokens]])).logits[0, -1]

    assert len(found) > 3
    for text in product(range(3), repeat=3):
        assert found[text] == pytest.approx(chance_of(text, logits_after, sampler), abs=1e-5)
