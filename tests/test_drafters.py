import pytest
import tiny
import torch

from distill.corpus.batches import Batch
from distill.corpus.states import OnlineStates
from distill.drafters import attention
from distill.drafters.session import Level
from distill.pipeline import opened
from distill.recipe import load_recipe
from distill.sampling import Sampler

VARIANTS = [
    ("eagle3", {}),
    ("eagle3", {"vocabulary": 40}),
    ("dflash", {}),
    ("dflash", {"causal": False}),
    ("dspark", {"vocabulary": 40}),
    ("dspark", {"causal": False}),
    ("standalone", {}),
]


def train(recipe, overrides):
    with opened(load_recipe(recipe, ["export.to=[]", *overrides])) as stages:
        stages.train()


def setup(family, options, depth=4):
    target = tiny.target()
    drafter, examples = tiny.drafter(family, target, depth, **options), tiny.examples(target, Sampler(), 3)
    batch = Batch.of(examples, OnlineStates(target, drafter.taps))
    return drafter, batch, tiny.all_anchors(batch, examples)


@pytest.mark.parametrize(("family", "options"), VARIANTS)
def test_training_logits_equal_decoding_logits_at_every_depth(family, options):
    assert_decodes_as_it_trains(*setup(family, options))


@torch.no_grad()
def assert_decodes_as_it_trains(drafter, batch, anchors):
    trained = torch.zeros(*anchors.shape, 4, len(drafter.head))
    trained[anchors] = drafter.rows(batch.tokens, batch.states.taps, anchors, 4).logits(drafter.head)
    session, rows = drafter.freeze(torch.float32).session(3, 40), slice(0, 3)
    row, at = torch.arange(3)[:, None], torch.zeros(3, dtype=torch.long)
    for counts in (anchors.byte().argmax(1), *torch.tensor([[1, 4, 2], [3, 1, 1], [2, 1, 3]])):
        span = (at[:, None] + torch.arange(int(counts.max()) + 1)).clamp(max=anchors.shape[1] - 1)
        session.observe(rows, batch.tokens[row, span], batch.states.taps[row, span[:, :-1]], counts)
        at += counts
        logits = [session.first(rows, 4)]
        logits += [session.next(rows, Level(d, batch.tokens[row, at[:, None] + 1 + d])) for d in range(3)]
        torch.testing.assert_close(torch.cat(logits, 1), trained[row[:, 0], at], atol=2e-4, rtol=1e-4)
        logits = [session.first(rows, 4)]
        for d in range(3):  # again as the second of a tree's two branches
            tokens = batch.tokens[row, at[:, None] + 1 + d] * torch.tensor([0, 1])
            parents, lineage = torch.tensor([[0, min(d, 1)]] * 3), torch.eye(2, dtype=torch.bool).repeat(3, 1, d + 1)
            logits.append(session.next(rows, Level(d, tokens, parents, lineage))[:, 1:])
        torch.testing.assert_close(torch.cat(logits, 1), trained[row[:, 0], at], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "options"), VARIANTS)
@torch.no_grad()
def test_nothing_past_an_anchor_or_in_another_example_changes_its_logits(family, options):
    drafter, batch, anchors = setup(family, options)
    n = int(anchors[1].nonzero()[3])
    index = int(anchors[0].sum()) + 3
    before = drafter.rows(batch.tokens, batch.states.taps, anchors, 4).logits(drafter.head)[index]
    for depth in range(4):
        tokens, taps = (batch.tokens + 1) % 258, torch.randn_like(batch.states.taps)
        known = n + 1 + (0 if family == "dflash" else depth)
        tokens[1, :known], taps[1, :n] = batch.tokens[1, :known], batch.states.taps[1, :n]
        after = drafter.rows(tokens, taps, anchors, 4).logits(drafter.head)[index]
        assert torch.equal(after[: depth + 1], before[: depth + 1])
        assert family == "dflash" or depth == 3 or not torch.allclose(after[depth + 1], before[depth + 1])


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_a_moved_row_drafts_as_before(family):
    drafter, batch, _ = setup(family, {})
    session, tokens = drafter.session(3, 40), torch.tensor([[5], [6], [7]])
    session.observe(slice(0, 3), batch.tokens[:, :9], batch.states.taps[:, :8], torch.tensor([8, 3, 6]))
    before = session.first(slice(0, 3), 4)[2:], session.next(slice(0, 3), Level(0, tokens))[2:]
    session.move(2, 0)
    after = session.first(slice(0, 1), 4), session.next(slice(0, 1), Level(0, tokens[2:]))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["dflash", "dspark"])
@pytest.mark.parametrize("causal", [True, False])
@torch.no_grad()
def test_only_a_causal_block_drafts_the_same_when_it_is_shortened(family, causal):
    drafter, batch, anchors = setup(family, {"causal": causal, "noise": 1.0})
    long, short = (drafter.rows(batch.tokens, batch.states.taps, anchors, depth).hidden for depth in (4, 2))
    assert torch.allclose(long[:, :2], short, atol=1e-4) == causal


@pytest.mark.parametrize("family", ["eagle3", "dspark"])
def test_recomputing_a_long_context_gives_the_same_gradients(family, monkeypatch):
    drafter, batch, anchors = setup(family, {})

    def gradient():
        hidden = drafter.rows(batch.tokens, batch.states.taps, anchors, 4).hidden
        return torch.autograd.grad(hidden.sin().sum(), drafter.fc.weight)[0]

    monkeypatch.setattr(attention, "attend_by_products", attention.attend)  # one kernel, so that both round alike
    kept = gradient()
    monkeypatch.setattr(attention, "LONG", 1)
    torch.testing.assert_close(gradient(), kept)
    monkeypatch.setattr("distill.drafters.block.PART", 7)  # which sums in another order
    assert (gradient() - kept).norm() < 1e-6 * kept.norm()


def test_attention_by_products_equals_that_of_torch():
    torch.manual_seed(0)
    shapes = (2, 5, 6, 8), (2, 3, 7, 8), (2, 3, 7, 8)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    visible = (torch.rand(2, 1, 5, 7) < 0.5).index_fill(3, torch.tensor([0]), True)
    ours, theirs = (kernel(*inputs, visible) for kernel in (attention.attend_by_products, attention.attend))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), inputs) for out in (ours, theirs)))


def test_freezing_in_bfloat16_leaves_rotary_frequencies_exact():
    drafter = tiny.drafter("standalone", tiny.target()).freeze(torch.bfloat16)
    assert drafter.model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert drafter.head.weight.dtype == torch.bfloat16
