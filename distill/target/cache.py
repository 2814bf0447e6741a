"""Key-value caches that can be rewound.

A pass first `open`s the cache for some rows, which writes its tokens behind each row's committed length. Nothing counts
until `commit`, so a rejected draft is simply overwritten.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from distill.target.static import static_slots

ATTENTION_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
SPAN_STEP = 32  # slots by which a batch's cache widens on a CPU


class SlotCache(Cache):
    """Attention keys and values in per-row slots, so that rows of a batch advance at their own pace."""

    def __init__(self, rows: int, slots: int, device: torch.device, like: "SlotCache | None" = None) -> None:
        """Given a used cache of the same model, layers of one shape share a tensor, and so move in one operation."""
        super().__init__(layers=[])
        self.slots_a_row = self.span = slots  # that there is memory for, and that it is laid out for
        self.length = torch.zeros(rows, dtype=torch.long, device=device)  # committed tokens
        self.buffers: dict[int, list[Tensor]] = {}  # layer → keys and values, [rows, heads, slots, d]
        self.pools: list[Tensor] = []  # the same memory, [layers, rows, heads, slots, d]
        alike: dict[tuple, list[int]] = {}
        for layer, pair in like.buffers.items() if like is not None else ():
            alike.setdefault(tuple((x.shape, x.device) for x in pair), []).append(layer)
        for layers in alike.values():
            self._allocate(layers, like.buffers[layers[0]])  # type: ignore[union-attr]

    def open(self, rows: slice, count: int, offset: int = 0, lineage: Tensor | None = None) -> Tensor:
        """Prepares a pass of `count` tokens a row, behind `offset` uncommitted ones. Returns positions, [B, count].

        In a tree, `lineage` [B, count, U] marks each token's ancestors and itself among the last U slots.
        """
        self.rows, length = rows, self.length[rows, None]
        self.end = static_slots() or int(length.max()) + offset + count
        self.past, self.aligned = self.end - count, len(length) == 1 and not static_slots()
        if len(length) > 1 and length.is_cpu and not static_slots() and length.any():
            self.end = self._fit(int(self.length.max()) + offset + count)
        elif self.end > self.span:
            self._fit(self.end)
        self.slots = length + torch.arange(offset, offset + count, device=length.device)
        self.row_index = torch.arange(len(length), device=length.device)[:, None]
        self.visible = torch.arange(self.end, device=length.device) <= self.slots[..., None] if self.past else None
        if lineage is None or self.visible is None:
            return self.slots
        nodes = self.slots[:, -1:] + torch.arange(1 - lineage.shape[2], 1, device=length.device)
        self.visible.scatter_(2, nodes[:, None].expand_as(lineage), lineage)
        return nodes[:, :1] + lineage.sum(2) - 1

    def mask(self, kind: str = "full_attention", window: int = 0) -> Tensor:
        """[B, 1, count, end]: True where a token of the open pass may attend."""
        visible = self.visible
        if visible is None:  # a prefill's mask is large, and seldom asked for
            visible = torch.arange(self.end, device=self.slots.device) <= self.slots[..., None]
        if kind != "full_attention":
            key = visible.cumsum(2) - 1  # positions along each token's own branch
            query = key[..., -1:]
            visible = visible & (key > query - window if kind == "sliding_attention" else key >= query - query % window)
        return visible[:, None]

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Stores [B, heads, count, d] and returns all that the open rows hold, [B, heads, end, d]."""
        if layer_idx not in self.buffers:
            self._allocate([layer_idx], [keys, values])
        held = [buffer[self.rows, :, : self.end] for buffer in self.buffers[layer_idx]]
        for buffer, new in zip(held, (keys, values), strict=True):
            if self.aligned:
                buffer[:, :, self.past :] = new
            else:
                buffer[self.row_index.to(new.device), :, self.slots.to(new.device)] = new.transpose(1, 2)
        return held[0], held[1]

    def straighten(self, path: Tensor) -> None:
        """Moves the tokens `path` [B, D] of the open pass to its front: a tree's branch becomes a chain."""
        places = self.row_index, self.slots[:, : path.shape[1]], self.slots.gather(1, path)
        for pool in self.pools:
            row, to, source = (index.to(pool.device) for index in places)
            pool[:, self.rows][:, row, :, to] = pool[:, self.rows][:, row, :, source]

    def share(self, rows: slice, count: int) -> None:
        """Gives all these rows the first `count` tokens of the first of them."""
        for pool in self.pools:
            pool[:, rows.start + 1 : rows.stop, :, :count] = pool[:, rows.start, None, :, :count]

    def commit(self, rows: slice, counts: Tensor) -> None:
        self.length[rows] += counts

    def move(self, source: int, to: int) -> None:
        """Puts row `source`, with its first uncommitted token, in the place of row `to`, and empties it."""
        if source != to:
            length = int(self.length[source])
            for pool in self.pools:
                pool[:, to, :, : length + 1] = pool[:, source, :, : length + 1]
            self.length[to] = length
        self.length[source] = 0

    def _allocate(self, layers: list[int], pair: list[Tensor]) -> None:
        pools = [x.new_zeros(len(layers), len(self.length), x.shape[1], self.slots_a_row, x.shape[3]) for x in pair]
        keys, values = (_laid_out(pool, self.span) for pool in pools)
        self.buffers |= {layer: [keys[index], values[index]] for index, layer in enumerate(layers)}
        self.pools += [keys, values]

    def _fit(self, needed: int) -> int:
        """Lays the rows out just over `needed` slots apart: a CPU multiplies contiguous keys without copying them."""
        if not needed <= self.span < needed + 2 * SPAN_STEP:
            self.span = min(self.slots_a_row, needed + SPAN_STEP)
            used = max([self.rows.stop, *(self.length.nonzero()[:, 0] + 1).tolist()])
            for pair in self.buffers.values():
                for index, old in enumerate(pair):
                    kept, pair[index] = old[:used, :, : self.span].clone(), _laid_out(old, self.span)
                    pair[index][:used, :, : kept.shape[2]] = kept
            self.pools = [_laid_out(pool, self.span) for pool in self.pools]
        return self.span

    # transformers asks these when it builds the masks of a prefill itself.
    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.end, 0


def _laid_out(x: Tensor, span: int) -> Tensor:
    """The memory of [..., rows, heads, slots, d], seen with `span` slots."""
    *lead, heads, _, d = x.shape
    return x.as_strided((*lead, heads, span, d), (*x.stride()[:-4], heads * span * d, span * d, d, 1))


class ScatteredCache(SlotCache):
    """For a check at load. It leaves a gap before the tokens of its third pass, and misstates its length, so that a
    model fails if it takes positions from the cache rather than from its inputs, as ALiBi does."""

    GAP = 600
    passes = 0

    def open(self, rows: slice, count: int, offset: int = 0, lineage: Tensor | None = None) -> Tensor:
        self.passes += 1
        if self.passes < 3:
            return super().open(rows, count)
        own = torch.ones(len(self.length), count, count, dtype=torch.bool, device=self.length.device).tril()
        return super().open(rows, count, self.GAP, torch.nn.functional.pad(own, (self.GAP, 0)))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past << 40


class StockCache:
    """transformers' own cache, for targets whose layers hold more than keys and values. One row only."""

    def __init__(self, config: Any, lookahead: int) -> None:
        self.config, self.lookahead = config, lookahead
        self.stock, self.started = DynamicCache(config=config), False

    def open(self, rows: slice, count: int) -> DynamicCache:
        self.pending = count
        return self.stock

    def commit(self, rows: slice, counts: Tensor) -> None:
        if self.lookahead and self.started:
            self.stock.crop(int(counts) - self.pending)
        elif self.lookahead:  # after the prefill, which is never taken back
            self.stock.activate_past_recording(recurrent_states_to_keep=self.lookahead)
        self.started = True

    def move(self, source: int, to: int) -> None:
        self.stock, self.started = DynamicCache(config=self.config), False
