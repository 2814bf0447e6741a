"""The fused head-and-loss against plain, dense formulas."""

import math
from itertools import product

import pytest
import torch
from enumeration import Table
from test_lossless import chance_of, one_round
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import RepetitionPenaltyLogitsProcessor

from distill.drafters.base import Rows
from distill.objectives import fused
from distill.objectives.chunk import Chunk, Columns, Labels
from distill.objectives.formulas import OBJECTIVES, block_terms, parse
from distill.objectives.fused import Objective
from distill.sampling import Sampler
from distill.target.head import Head
from distill.training.vocabulary import shortlist

A, D, H, V, R = 11, 3, 8, 30, 4
MEAN_ALPHA, PROGRESS = torch.tensor([0.5, 0.3, 0.1]), 0.2


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(fused, "MIN_CHUNK_ROWS", 4 * D)
    monkeypatch.setattr(fused, "CHUNK_LOGITS", {"cpu": 1})


def case(reduced, sampler):
    torch.manual_seed(0)
    teacher, final = Head(torch.randn(V, H) / 2, torch.randn(V), 0.9, 8.0), torch.randn(A + D, H)
    position = torch.arange(A)[:, None] + torch.arange(D)
    text = torch.multinomial(sampler.probs(teacher(final)), 1)[:, 0]
    text[5] = teacher(final)[5].argmin()  # as when a recomputed p(y) falls off the top-p boundary
    ids = torch.arange(0, V, 2) if reduced else None
    student = Head(torch.randn(V, H) / 2)
    columns = Columns(student.select(ids) if reduced else student, teacher, ids)
    leaves = torch.randn(A, D, H), torch.randn(A, D, R), torch.randn(len(columns.student), R) / 2
    return Rows(*(x.requires_grad_() for x in leaves)), Labels(text[position], position < A, position, final), columns


def plain_loss(name, rows, labels, columns, sampler, weighting):
    """One anchor and one row at a time, in float64, over the whole vocabulary."""
    kept = torch.arange(V) if columns.ids is None else columns.ids
    student = (rows.hidden @ columns.student.weight.T + rows.extra @ rows.extra_weight.T).double() / sampler.temperature
    teacher = columns.teacher(labels.final)
    total = 0
    for a in range(A):
        losses, alphas, terms, r, m = [], [], [], torch.tensor(1.0), torch.tensor(1.0)
        for d in range(int(labels.valid[a].sum())):
            q = torch.zeros(V, dtype=torch.float64).index_copy(0, kept, student[a, d].softmax(0))
            logits, y = teacher[labels.position[a, d]], labels.tokens[a, d]
            p, whole = sampler.probs(logits).double(), (logits.double() / sampler.temperature).softmax(0)
            inside = p * (q > 0)
            alpha, forward = (
                torch.minimum(p, q).sum(),
                divergence(inside / inside.sum(), q) if inside.sum() else 0 * q.sum(),
            )
            blend = math.exp(-3 * MEAN_ALPHA[d])
            losses.append({
                "ce": -q[y].log() if q[y] else 0,
                "kl": forward,
                "reverse_kl": divergence(q, whole),
                "jsd": (divergence(p, (p + q) / 2) + divergence(q, (p + q) / 2)) / 2,
                "tv": (p - q).abs().sum() / 2,
                "lk": blend * forward + (1 - blend) * (1 - alpha),
            }.get(name))  # fmt: skip
            alphas.append(float(alpha.detach() if weighting == "reach sampled" else p[q.argmax()]))
            terms.append(torch.minimum(m * p, r * q).sum())
            r = r * q[y] / p[y] if p[y] else r * 0
            m = torch.minimum(m, r)
        if name == "bv":
            live = [term ** (2 * PROGRESS) for term in terms if term > 0]
            total += -(sum(live) / len(live)).log() / (2 * PROGRESS) if live else 0
            continue
        weights = [0.8**d / (1 + 0.8 + 0.64) for d in range(D)]
        if weighting != "decay":
            reach = [math.prod(0.3 + 0.7 * alpha for alpha in alphas[: k + 1]) for k in range(len(alphas))]
            weights = [sum(reach[t:]) / 6 for t in range(D)]
        total += sum(weight * loss for weight, loss in zip(weights, losses, strict=False))
    return total


def divergence(a, b):
    return (a[a > 0] * (a[a > 0] / b[a > 0]).log()).sum()


def check(name, reduced, sampler, weighting):
    rows, labels, columns = case(reduced, sampler)
    kind, _, drafts = weighting.partition(" ")
    objective = Objective(parse(name), sampler, "reach" if kind == "reach" else 0.8, drafts, MEAN_ALPHA, PROGRESS)
    value, _ = objective(rows, labels, columns)
    expected = sum(w * plain_loss(term, rows, labels, columns, sampler, weighting) for term, w in parse(name).items())
    assert value.item() == pytest.approx(expected.item(), rel=1e-5)
    leaves = rows.hidden, rows.extra, rows.extra_weight
    for ours, theirs in zip(
        torch.autograd.grad(3 * value, leaves), torch.autograd.grad(3 * expected, leaves), strict=True
    ):
        assert ours.isfinite().all() and ours.any()
        torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("sampler", [Sampler(0.7), Sampler(0.9, top_k=2), Sampler(1.0, top_p=0.7, min_p=0.05)])
@pytest.mark.parametrize("reduced", [False, True], ids=["full", "reduced"])
@pytest.mark.parametrize("name", [*OBJECTIVES, "0.5*kl + 2*tv + bv"])
def test_values_and_gradients_equal_the_plain_formulas(name, reduced, sampler):
    check(name, reduced, sampler, "decay")


@pytest.mark.parametrize("weighting", ["reach sampled", "reach argmax"])
def test_reach_weights_follow_the_way_of_drafting(weighting):
    check("kl", True, Sampler(0.7), weighting)


def from_logits(student, teacher, tokens):
    """One anchor whose rows have these logits."""
    identity, depth = Head(torch.eye(student.shape[1])), len(student)
    labels = Labels(torch.tensor([tokens]), torch.ones(1, depth, dtype=torch.bool), torch.arange(depth)[None], teacher)
    return Rows(student[None]), labels, Columns(identity, identity)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_impossible_token_gives_finite_gradients(name):
    student = torch.zeros(1, 3, requires_grad=True)
    value, _ = Objective({name: 1}, Sampler(top_k=2))(*from_logits(student, torch.tensor([[0.0, 0.0, -99.0]]), [0]))
    assert torch.autograd.grad(value, student)[0].isfinite().all()
    assert name != "kl" or value.item() == pytest.approx(0.405, abs=1e-3)


@pytest.mark.parametrize("sampler", [Sampler(1.5), Sampler(1.5, top_k=2)])
def test_the_estimate_of_bv_is_the_expected_length_under_block_verification(sampler):
    p, q, estimate = Table(2), Table(3), 0.0
    for text in product(range(3), repeat=3):
        rows, labels, columns = from_logits(q.after_each(text[:-1]), p.after_each(text[:-1]), text)
        log_a, live = block_terms(Chunk(rows.hidden, labels, columns, sampler))
        estimate += chance_of(text, p, sampler) * (1 + float(log_a.exp()[live].sum()))
    rounds = one_round(p, q, sampler, "block", 3, draft_sampler=Sampler(1.5))  # in training q is never truncated
    assert estimate == pytest.approx(sum(len(text) * share for text, share in rounds.items()), abs=1e-5)


def test_the_confidence_head_learns_the_acceptance_rate():
    rows, labels, columns = case(False, Sampler())
    rows.confidence = torch.randn(A, D, requires_grad=True)
    value, alpha = Objective({"kl": 1}, Sampler())(rows, labels, columns)
    p, q = columns.teacher(labels.final).softmax(-1)[labels.position], rows.logits(columns.student).softmax(-1)
    torch.testing.assert_close(alpha, torch.minimum(p, q).sum(-1))
    expected = (rows.confidence.sigmoid() - alpha) * labels.valid / D
    torch.testing.assert_close(torch.autograd.grad(value, rows.confidence)[0], expected)


def test_no_tensor_is_larger_than_one_chunk_of_logits():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    head, position = Head(torch.randn(5000, 4)), torch.arange(200)[:, None] + torch.arange(D)
    labels = Labels(position, position < 200, position, torch.randn(203, 4))
    with Largest() as largest:
        rows = Rows(torch.randn(200, D, 4, requires_grad=True))
        Objective({"lk": 1, "bv": 1}, Sampler())(rows, labels, Columns(head, head))[0].backward()
    assert largest.size == 4 * D * 5000


def test_a_shortlist_holds_the_batch_and_stands_for_the_whole_vocabulary():
    generator = torch.Generator().manual_seed(0)
    head, mass, present = Head(torch.randn(4000, 2)), 1 / torch.arange(1.0, 4001), torch.tensor([3999, 17, 3999])
    draws = [shortlist(head, head, mass / mass.sum(), 400, present, generator) for _ in range(200)]
    assert all(
        len(c.ids) == 512 and c.locate(present)[1].all() and c.weight[c.locate(present)[0]].eq(1).all() for c in draws
    )
    rare = torch.stack([c.weight[c.ids >= 2000].sum() for c in draws])
    assert float(rare.mean()) == pytest.approx(2000, rel=0.04)


def test_the_loss_on_a_shortlist_tracks_the_full_one_and_vanishes_with_it():
    torch.manual_seed(0)
    head, final = Head(torch.randn(4000, H) / 4, -torch.arange(1.0, 4001).log()), torch.randn(60, H)
    labels = Labels(torch.zeros(60, 1).long(), torch.ones(60, 1).bool(), torch.arange(60)[:, None], final)
    mass, generator = head(final).softmax(-1).mean(0), torch.Generator().manual_seed(0)
    draws = [shortlist(head, head, mass, 700, labels.tokens, generator) for _ in range(10)]
    objective, off = Objective({"kl": 1}, Sampler()), Rows((final + torch.randn(60, H))[:, None])
    full = objective(off, labels, Columns(head, head))[0].item()
    assert sum(objective(off, labels, columns)[0].item() for columns in draws) / 10 == pytest.approx(full, rel=0.03)
    assert objective(Rows(final[:, None]), labels, draws[0])[0].item() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("kind", ["full", "reduced", "shortlist", "shortlist with the whole teacher"])
def test_p_is_what_serving_samples_from(kind):
    torch.manual_seed(0)
    head, final, text = Head(torch.randn(V, H)), torch.randn(2, 6, H), 2 * torch.randint(V // 2, (2, 6))
    ids, sampler = torch.arange(0, V, 2), Sampler(0.7, top_k=0 if kind == "shortlist" else 9, repetition_penalty=1.5)
    columns = {
        "full": Columns(head, head),
        "reduced": Columns(head.select(ids), head, ids),
        "shortlist": Columns(head.select(ids), head.select(ids), ids, torch.ones(V // 2)),
    }.get(kind) or Columns(head.select(ids), head, ids, torch.ones(V // 2))
    anchors = torch.zeros(2, 6, dtype=torch.bool).index_fill(1, torch.tensor([2]), True)
    p = Chunk(None, Labels.of(text, torch.ones_like(anchors), final, anchors, 2), columns, sampler).p
    for depth in range(2):
        logits = RepetitionPenaltyLogitsProcessor(1.5)(text[:, : 3 + depth], head(final[:, 2 + depth]))
        expected = sampler.probs(logits)[:, slice(None) if kind == "full" else ids]
        torch.testing.assert_close(p[:, depth], expected / expected.sum(1, True) if "shortlist" in kind else expected)


@pytest.mark.slow
def test_the_loss_compiles_to_one_graph_for_all_chunks_and_steps(monkeypatch):
    """Traced as for a GPU, but run by the plain kernels."""
    from torch._dynamo.utils import counters

    monkeypatch.setattr(fused, "COMPILERS", {"cpu": "aot_eager"})
    counters.clear()
    for progress in (0.2, 0.4):
        monkeypatch.setitem(globals(), "PROGRESS", progress)
        check("+".join(OBJECTIVES), True, Sampler(1.0, top_p=0.7), "reach sampled")
    assert not counters["graph_break"] and 1 <= counters["stats"]["unique_graphs"] <= 2
