"""Attention from anchors: each sees its example's context before it, and keys of its own.

No mask of all queries by all keys is ever formed, so memory grows linearly with the length of an example.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from distill.target.attention import by_products

KeysValues = tuple[Tensor, Tensor]  # each [..., kv heads, d]
LONG = 2048  # context length from which a GPU attends in one sparse kernel, and a CPU recomputes in the backward pass
TILE = 128  # queries and keys in a block of that kernel


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """q [B, Q, heads, d]; k, v [B, kv heads, N, d]; visible [B, 1, Q, N] → [B, Q, heads, d]."""
    grouped = q.shape[2] != k.shape[1]
    return scaled_dot_product_attention(q.transpose(1, 2), k, v, visible, enable_gqa=grouped).transpose(1, 2)


def attend_by_products(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """The same, with the heads of a group as one matrix. With its backward pass, this takes a CPU a third as long."""
    return by_products(q.transpose(1, 2), k, v, torch.where(visible, 0, -torch.inf).to(k.dtype)).transpose(1, 2)


def within(visible: Tensor, earliest: Tensor | None) -> Tensor:
    """Hides from [B, 1, Q, N] the keys before `earliest` [B, Q]."""
    if earliest is None:
        return visible
    return visible & (torch.arange(visible.shape[-1], device=visible.device) >= earliest[:, None, :, None])


def attend_from_anchors(
    q: Tensor, context: KeysValues, own: KeysValues, anchors: Tensor, causal: bool, earliest: Tensor | None = None
) -> Tensor:
    """Each anchor's queries [A, Q, heads, d] see its example's context [B, N, ...] before it, from position `earliest`
    [A, Q] on, and its own keys [A, S, ...]. If `causal`, the queries are the last Q of those S."""
    sparse = q.is_cuda and anchors.shape[1] >= LONG and q.shape[-1] >= 16  # the kernel takes no narrower heads
    return (in_tiles if sparse else in_pieces)(q, context, own, anchors, causal, earliest)


def in_pieces(
    q: Tensor, context: KeysValues, own: KeysValues, anchors: Tensor, causal: bool, earliest: Tensor | None
) -> Tensor:
    """A few anchors of one example at a time: no padding, and little of the mask is empty."""
    queries, own_count = q.shape[1], own[0].shape[1]
    among_own = torch.ones(queries, own_count, dtype=torch.bool, device=q.device)
    if causal:
        among_own = among_own.tril(own_count - queries)
    kernel = attend if q.is_cuda or anchors.shape[1] >= LONG else attend_by_products  # which takes more memory
    size = max(8, (1024 if q.is_cuda else 128) // max(queries, own_count))
    marked = [marks.nonzero()[:, 0] for marks in anchors.cpu()]  # on the host, so that the loop never waits for a GPU
    pieces = [(row, part) for row, positions in enumerate(marked) for part in positions.split(size) if len(part)]
    sizes = [len(part) for _, part in pieces]
    before = torch.cat(marked).to(q.device)[:, None].expand(-1, queries)
    spans = (before[..., None] if earliest is None else torch.stack([before, earliest], -1)).split(sizes)

    def piece(index: int, q: Tensor, own_k: Tensor, own_v: Tensor, k: Tensor, v: Tensor) -> Tensor:
        key, span = torch.arange(len(k), device=q.device), spans[index].flatten(0, 1)
        seen = key < span if earliest is None else (key < span[:, :1]) & (key >= span[:, 1:])
        visible = torch.cat([seen, torch.kron(torch.eye(len(q), dtype=torch.bool, device=q.device), among_own)], 1)
        k, v = (torch.cat([x, y.flatten(0, 1)]).transpose(0, 1)[None] for x, y in ((k, own_k), (v, own_v)))
        return kernel(q.flatten(0, 1)[None], k, v, visible[None, None])[0].unflatten(0, (-1, queries))

    def cut(q: Tensor, own_k: Tensor, own_v: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Views of each piece's share."""
        keys, values = k.unbind(), v.unbind()
        for (row, positions), *parts in zip(pieces, *(x.split(sizes) for x in (q, own_k, own_v)), strict=True):
            yield *parts, keys[row][: int(positions[-1])], values[row][: int(positions[-1])]

    if anchors.shape[1] >= LONG:
        return _Recomputed.apply(piece, cut, q, *own, *context)
    return torch.cat([piece(index, *parts) for index, parts in enumerate(cut(q, *own, *context))])


class _Recomputed(torch.autograd.Function):
    """Keeps no piece's mask, and computes each again for its gradient.

    Results go straight into whole tensors. A checkpoint for each piece leaves small allocations between ever larger
    freed ones, and the process then grows faster than the length.
    """

    @staticmethod
    def forward(ctx: Any, piece: Callable, cut: Callable, *inputs: Tensor) -> Tensor:
        ctx.piece, ctx.cut, attended = piece, cut, torch.empty_like(inputs[0])
        ctx.save_for_backward(*inputs)
        for index, (parts, (out, *_)) in enumerate(zip(cut(*inputs), cut(attended, *inputs[1:]), strict=True)):
            out.copy_(piece(index, *parts))
        return attended

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = [torch.zeros_like(x, dtype=torch.float32) for x in inputs]
        shares = zip(ctx.cut(*inputs), ctx.cut(*totals), ctx.cut(outer, *inputs[1:]), strict=True)
        for index, (parts, sums, (given, *_)) in enumerate(shares):
            leaves = [x.detach().requires_grad_() for x in parts]
            with torch.enable_grad():
                attended = ctx.piece(index, *leaves)
            for total, gradient in zip(sums, torch.autograd.grad(attended, leaves, given), strict=True):
                total += gradient
        return None, None, *totals


def in_tiles(
    q: Tensor, context: KeysValues, own: KeysValues, anchors: Tensor, causal: bool, earliest: Tensor | None
) -> Tensor:
    """The batch as one sequence of queries and one of keys, all contexts and then all own keys, in one kernel."""
    count, queries, own_count = len(q), q.shape[1], own[0].shape[1]
    anchor = anchors.flatten().nonzero_static(size=count)  # [A, 1] as a key's index
    example = anchor - anchor % anchors.shape[1]
    first_own = anchors.numel() + own_count * torch.arange(count, device=q.device)[:, None]
    hidden_own = torch.arange(queries - 1, -1, -1, device=q.device) * causal
    bounds = example if earliest is None else example + earliest, anchor, first_own, first_own + own_count - hidden_own
    whole_tiles = torch.arange(-(-count * queries // TILE) * TILE, device=q.device).clamp(max=count * queries - 1)
    spans = [x.expand(count, queries).flatten()[whole_tiles] for x in bounds]
    k, v = (torch.cat([x.flatten(0, 1), y.flatten(0, 1)]) for x, y in zip(context, own, strict=True))
    q, k, v = (x.transpose(0, 1)[None] for x in (q.flatten(0, 1)[whole_tiles], k, v))
    attended = _kernel()(q, k, v, block_mask=tile_mask(spans, k.shape[2]), enable_gqa=True)
    return attended[0, :, : count * queries].transpose(0, 1).unflatten(0, (count, queries))


def tile_mask(spans: list[Tensor], keys: int) -> BlockMask:
    """Query `i` sees the keys from `a[i]` up to `b[i]`, and from `c[i]` up to `d[i]`. Tiles that hold none of those are
    skipped, and tiles that hold nothing else are not masked."""
    a, b, c, d = spans

    def sees(_row: Tensor, _head: Tensor, i: Tensor, key: Tensor) -> Tensor:
        return ((key >= a[i]) & (key < b[i])) | ((key >= c[i]) & (key < d[i]))

    start = torch.arange(0, keys, TILE, device=a.device)
    low, high = torch.stack(spans).view(4, -1, TILE).aminmax(dim=-1, keepdim=True)  # each [4, query tiles, 1]
    touched = ((start + TILE > low[0::2]) & (start < high[1::2])).any(0)
    full = (start >= high[0]) & (start + TILE <= low[1])
    lists = [
        listed.int()[None, None]
        for tiles in (touched & ~full, full)
        for listed in (tiles.sum(-1), tiles.byte().argsort(dim=-1, descending=True, stable=True))
    ]
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=TILE, mask_mod=sees, seq_lengths=(len(a), keys))  # type: ignore[arg-type,misc]


@cache
def _kernel() -> Callable[..., Tensor]:
    return torch.compile(flex_attention, dynamic=True)
