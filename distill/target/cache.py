"""Key-value caches that can be rewound.

A pass first `open`s the cache for some rows, which writes its tokens behind each row's committed length. Nothing counts
until `commit`, so a rejected draft is simply overwritten.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

ATTENTION_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}


class SlotCache(Cache):
    """Attention keys and values in per-row slots, so that rows of a batch advance at their own pace."""

    def __init__(self, rows: int, slots: int, device: torch.device) -> None:
        super().__init__(layers=[])
        self.shape = rows, slots
        self.length = torch.zeros(rows, dtype=torch.long, device=device)  # committed tokens
        self.buffers: dict[int, list[Tensor]] = {}  # layer → keys and values, [rows, heads, slots, d]

    def open(self, rows: slice, count: int, offset: int = 0) -> Tensor:
        """Prepares a pass of `count` tokens a row, behind `offset` uncommitted ones. Returns positions, [B, count]."""
        self.rows, length = rows, self.length[rows]
        self.past = int(length.max()) + offset
        self.end = self.past + count
        self.slots = length[:, None] + offset + torch.arange(count, device=length.device)
        self.row_index = torch.arange(len(length), device=length.device)[:, None]
        return self.slots

    def mask(self, kind: str = "full_attention", window: int = 0) -> Tensor:
        """[B, 1, count, end]: True where a token of the open pass may attend."""
        query, key = self.slots[:, None, :, None], torch.arange(self.end, device=self.slots.device)
        visible = key <= query
        if kind == "sliding_attention":
            visible &= key > query - window
        elif kind == "chunked_attention":
            visible &= key // window == query // window
        return visible

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Stores [B, heads, count, d] and returns all that the open rows hold, [B, heads, end, d]."""
        if layer_idx not in self.buffers:
            rows, slots = self.shape
            self.buffers[layer_idx] = [x.new_zeros(rows, x.shape[1], slots, x.shape[3]) for x in (keys, values)]
        held = [buffer[self.rows, :, : self.end] for buffer in self.buffers[layer_idx]]
        for buffer, new in zip(held, (keys, values), strict=True):
            if len(new) == 1:
                buffer[:, :, self.past :] = new
            else:
                buffer[self.row_index, :, self.slots] = new.transpose(1, 2)
        return held[0], held[1]

    def commit(self, rows: slice, counts: Tensor) -> None:
        self.length[rows] += counts

    def move(self, source: int, to: int) -> None:
        """Puts row `source`, with its first uncommitted token, in the place of row `to`, and empties it."""
        if source != to:
            length = int(self.length[source])
            for pair in self.buffers.values():
                for buffer in pair:
                    buffer[to, :, : length + 1] = buffer[source, :, : length + 1]
            self.length[to] = length
        self.length[source] = 0

    # transformers asks these when it builds the masks of a prefill itself.
    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.end, 0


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
