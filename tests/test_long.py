"""Attention from anchors against one plain mask, the memory that it holds, and positions far into a context."""

import shutil

import peer
import pytest
import tiny
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_map_only
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from distill.drafters import attention
from distill.drafters.layers import Shape, rotate

# queries, own keys, causal, window: EAGLE-3's first and a later step, and blocks
LOOKS = [(1, 0, True, None), (1, 3, True, 150), (5, 5, True, None), (5, 5, False, 150)]
each_look = pytest.mark.parametrize(("queries", "own", "causal", "window"), LOOKS)


def problem(queries, own, causal, window, device="cpu", length=420):
    torch.manual_seed(0)
    anchors = torch.rand(3, length) < torch.tensor([[0.9], [0.0], [0.4]]) / queries
    anchors[:, 0] = False
    count, position = int(anchors.sum()), anchors.nonzero()[:, 1:]
    shapes = [(count, queries, 4, 16), *[(3, length, 2, 16)] * 2, *[(count, own, 2, 16)] * 2]
    q, *kv = (torch.randn(shape).to(device).requires_grad_() for shape in shapes)
    earliest = (position + torch.arange(queries) - window).clamp(min=0).to(device) if window else None
    return q, tuple(kv[:2]), tuple(kv[2:]), anchors.to(device), causal, earliest


def plainly(q, context, own, anchors, causal, earliest):
    found = []
    for a, (row, n) in enumerate(anchors.nonzero().tolist()):
        for i in range(q.shape[1]):
            start, end = 0 if earliest is None else int(earliest[a, i]), own[0].shape[1] - causal * (q.shape[1] - 1 - i)
            k, v = (
                torch.cat([x[row, start:n], y[a, :end]]).repeat_interleave(2, 1)
                for x, y in zip(context, own, strict=True)
            )
            found.append(torch.einsum("hn,nhd->hd", (torch.einsum("hd,nhd->hn", q[a, i], k) / 4).softmax(-1), v))
    return torch.stack(found).view_as(q)


@each_look
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_both_ways_to_attend_equal_the_plain_one(queries, own, causal, window, monkeypatch):
    masks = []

    def uncompiled(q, k, v, block_mask, **options):  # it obeys the mask's function, and ignores its lists of tiles
        masks.append(block_mask)
        return flex_attention(q, k, v, block_mask=block_mask, **options)

    monkeypatch.setattr(attention, "_kernel", lambda: uncompiled)
    inputs = problem(queries, own, causal, window)
    expected = plainly(*inputs)
    torch.testing.assert_close(attention.in_pieces(*inputs), expected)
    torch.testing.assert_close(attention.in_tiles(*inputs), expected)

    (mask,) = masks
    exact = create_block_mask(mask.mask_mod, None, None, *mask.seq_lengths, device="cpu")
    assert (mask.to_dense() >= exact.to_dense()).all()
    assert mask.sparsity() > 0.8 * exact.sparsity() > 30
    for count, tiles, most, allowed in zip(
        *(x[0, 0] for m in (mask, exact) for x in (m.full_kv_num_blocks, m.full_kv_indices)), strict=True
    ):
        assert set(tiles[:count].tolist()) <= set(allowed[:most].tolist())
    assert window or mask.full_kv_num_blocks.any()


@each_look
def test_recomputing_gives_the_plain_gradients(queries, own, causal, window, monkeypatch):
    monkeypatch.setattr(attention, "LONG", 1)
    inputs = problem(queries, own, causal, window, length=200)
    leaves = [inputs[0], *inputs[1], *inputs[2]]
    outputs = attention.in_pieces(*inputs), plainly(*inputs)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.sin().sum(), leaves)) for x in outputs))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.filterwarnings("error:flex_attention called without")
@torch.no_grad()
def test_the_compiled_kernel_attends_rightly_on_a_cpu_where_it_has_no_backward_pass():
    for look in LOOKS:
        inputs = tree_map_only(torch.Tensor, torch.detach, problem(*look))
        torch.testing.assert_close(attention.in_tiles(*inputs), attention.in_pieces(*inputs))


@each_look
@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_sparse_kernel_gives_the_same_values_and_gradients(queries, own, causal, window):
    for length in (2500, 3001):
        inputs = problem(queries, own, causal, window, "cuda", length)
        leaves = [inputs[0], *inputs[1], *(inputs[2] if own else ())]
        outputs = [way(*inputs) for way in (attention.in_tiles, attention.in_pieces)]
        results = [(x, *torch.autograd.grad(x.sin().sum(), leaves)) for x in outputs]
        torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("family", ["eagle3", "dspark"])
def test_what_the_backward_pass_keeps_grows_linearly(family):
    drafter = tiny.drafter(family, tiny.target(), 2)

    def kept(length):
        sizes = {}

        def note(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            tokens = torch.randint(258, (1, length))
            rows = drafter.rows(tokens, torch.randn(1, length, 3, 32), torch.arange(length)[None] % 4 == 1, 2)
        assert rows.hidden.requires_grad
        return sum(sizes.values())

    assert kept(4096) < 2.05 * kept(2048)


@pytest.mark.parametrize("rope", [{"rope_type": "linear", "factor": 4.0, "rope_theta": 1e6}, peer.LLAMA3, peer.YARN])
def test_scaled_rotations_equal_transformers_at_position_30000(rope):
    x, position = torch.randn(1, 1, 2, 64), torch.tensor([[30_000]])
    rotary = LlamaRotaryEmbedding(LlamaConfig(head_dim=64, rope_parameters=dict(rope), max_position_embeddings=1024))
    expected, _ = apply_rotary_pos_emb(x, x, *rotary(x, position), unsqueeze_dim=2)
    torch.testing.assert_close(rotate(x, position, rope["rope_theta"], tuple(rope.items())), expected)


def test_a_new_drafter_matches_content_over_the_whole_context_and_tells_neighbours_apart_at_its_end():
    shape = Shape.of(tiny.target(max_position_embeddings=32_768, hidden_size=256, head_dim=64))
    assert shape.max_position_embeddings == 32_768
    slow = (torch.arange(64) % 32 >= 16).float().view(1, 64)

    def likeness(x, a, b):
        return float(torch.cosine_similarity(*(rotate(x, torch.tensor(p), shape.rope_theta) for p in (a, b))))

    assert likeness(slow, 0, 30_000) > 0.95
    assert likeness(1 - slow, 30_000, 30_001) == pytest.approx(likeness(1 - slow, 0, 1), abs=1e-3)
    assert likeness(1 - slow, 30_000, 30_001) < 0.98
