from itertools import product

import pytest
import tiny
import torch
from test_decoding import GREEDY, near_copy

from distill.decoding import tree
from distill.decoding.loop import Decoder
from distill.decoding.tree import TreeSession
from distill.drafters.ngram import History, Ngram
from distill.drafters.session import Level
from distill.errors import DistillError
from distill.sampling import Sampler
from distill.settings import DecodingSettings

ROW = slice(0, 1)


def branches(draft, row=0):
    found = [()]
    for token, parent in zip(
        draft.tokens[row, : draft.counts[row]].tolist(), draft.parents[row].tolist(), strict=False
    ):
        found.append((*found[parent], token))
    return found[1:]


def observed(session, target, taps, text):
    tokens = torch.tensor([text])
    session.observe(ROW, tokens, target.states(tokens[:, :-1], taps).taps, torch.tensor([len(text) - 1]))
    return session


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_a_tree_holds_the_likeliest_prefixes_of_all(family, monkeypatch):
    monkeypatch.setattr(tree, "WORTH_GROWING", 1)
    monkeypatch.setattr(tree, "level_width", lambda nodes: 4)
    target, text = tiny.target(vocab_size=4), [2, 0, 1, 3, 2, 0, 3]
    drafter = tiny.drafter(family, target, noise=0.3, **{} if family == "standalone" else {"start": "random"})
    chain, reach = observed(drafter.session(1, 40), target, drafter.taps, text), {}
    for tokens in product(range(4), repeat=3):  # every prefix, scored as a chain
        logits = [chain.first(ROW, 3), *(chain.next(ROW, Level(d, torch.tensor([[tokens[d]]]))) for d in range(2))]
        q = Sampler(2.0).probs(torch.cat(logits, 1))[0, range(3), tokens].cumprod(0)
        reach |= {tokens[: d + 1]: float(q[d]) * tree.DISCOUNT**d for d in range(3)}
    session = TreeSession(drafter.session(1, 40), None, DecodingSettings(tree_nodes=9), 2.0)
    found = branches(observed(session, target, drafter.taps, text).propose(ROW, 3, None, tiny.chance()))
    assert found == sorted(reach, key=reach.get, reverse=True)[:9]
    assert max(map(len, found)) > 1


@torch.no_grad()
def test_lookup_adds_a_copy_that_the_drafter_has_no_words_for():
    target, text = tiny.target(), [*range(100, 120), 7, *range(100, 112)]
    drafter = tiny.drafter("eagle3", target)
    drafter.restrict(torch.arange(50))
    session = TreeSession(drafter.session(1, 99), History(1, 99), DecodingSettings(tree_nodes=12), 1.0)
    found = branches(observed(session, target, drafter.taps, text).propose(ROW, 3, None, tiny.chance()))
    assert (112, 113, 114) in found
    assert len(set(found)) == 12 and any(branch[0] < 50 for branch in found)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_trees_in_ragged_batches_equal_plain_uncached_decoding(architecture):
    target, uncached, prompts = tiny.target(architecture), tiny.model(architecture), tiny.prompts(4)
    settings = DecodingSettings(draft_tokens=5, tree_nodes=12)
    if target.tier == "single":
        with pytest.raises(DistillError, match="chains but not trees"):
            Decoder(target, GREEDY, set(), Ngram(), settings)
        return
    decoder = Decoder(
        target, GREEDY, set(), near_copy(architecture, target, 0.2 if architecture == "gemma3" else 0.02), settings, 3
    )
    replies = decoder.generate(prompts, 16, tiny.chance())
    assert [reply.tokens for reply in replies] == [tiny.plain_greedy(uncached, prompt, 16) for prompt in prompts]
    assert any(ranks != list(range(1, len(ranks) + 1)) for reply in replies for ranks in reply.ranks)


@pytest.mark.parametrize("shape", [{"tree_nodes": 10}, {"confidence": 0.2}, {"tree_nodes": 10, "confidence": 0.1}])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_row_of_a_batch_gets_the_penalised_text_and_the_rounds_that_it_gets_alone(family, shape):
    target, model, prompts = tiny.target(vocab_size=12), tiny.model(vocab_size=12), tiny.prompts(4, 12)
    arguments = target, Sampler(0.0, repetition_penalty=1.3), {1}, tiny.drafter(family, target, noise=0.3)
    together, alone = (
        Decoder(*arguments, DecodingSettings(**shape), size).generate(prompts, 12, tiny.chance()) for size in (3, 1)
    )
    for prompt, reply in zip(prompts, together, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, repetition_penalty=1.3)
        assert prompt + reply.tokens == expected[0].tolist()
    assert [(r.accepted, r.rejected) for r in together] == [(r.accepted, r.rejected) for r in alone]


def test_confidence_cuts_drafts_short():
    target, prompts = tiny.target(), tiny.prompts(3)

    def drafted(confidence):
        settings = DecodingSettings(draft_tokens=6, confidence=confidence)
        replies = Decoder(target, GREEDY, set(), near_copy("llama", target), settings).generate(
            prompts, 20, tiny.chance()
        )
        return [len(kept) + len(rest) for r in replies for kept, rest in zip(r.ranks[:-1], r.rejected, strict=False)]

    assert set(drafted(0)) == {6} and set(drafted(1)) == {0}
    assert len(set(drafted(0.1))) > 1
