"""EAGLE-3 (Li et al., arXiv 2503.01840): one layer on three fused target states, unrolled on its own.

The row at position `t` pairs a state `g` with token `t + 1`, and predicts token `t + 2`. `g` is the target's fused
state where the target has one, and the layer's own previous output beyond.
"""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from distill.drafters.base import Rows, Sample, ahead
from distill.drafters.copying import start_eagle3
from distill.drafters.layers import Layer, Norm, Shape, TappedDrafter, attend, attend_from_anchors
from distill.drafters.session import Level, Session, StepSession
from distill.errors import DistillError
from distill.settings import DrafterSettings
from distill.target.cache import SlotCache
from distill.target.loading import Target
from distill.target.model import LanguageModel


class EagleLayer(Layer):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, 2 * shape.hidden_size, normalise=False)
        self.hidden_norm = Norm(shape.hidden_size, shape.rms_norm_eps)


class Eagle3(TappedDrafter):
    family = "eagle3"

    def __init__(self, target: LanguageModel, shape: Shape, taps: tuple[int, ...]) -> None:
        super().__init__(target, shape, taps)
        self.midlayer = EagleLayer(shape)

    @classmethod
    def choose_taps(cls, target: LanguageModel, settings: DrafterSettings) -> tuple[int, ...]:
        if len(settings.taps or "123") != 3 or (settings.layers or 1) != 1:
            raise DistillError("An EAGLE-3 drafter that every engine can run has three taps and one layer.")
        return super().choose_taps(target, settings)

    @classmethod
    def create(cls, target: Target, settings: DrafterSettings, depth: int, sample: Callable[[], Sample]) -> Self:
        drafter = cls(target, Shape.of(target), cls.choose_taps(target, settings)).to(target.device)
        gain = drafter.fit_start(target, sample())
        if settings.start == "copying":
            start_eagle3(drafter, drafter.midlayer, sample(), gain)
        return drafter

    def inputs(self, tokens: Tensor, g: Tensor) -> Tensor:
        """[...] tokens and [..., H] states → [..., 2H]."""
        return torch.cat([self.midlayer.input_layernorm(self.embedding[tokens]), self.midlayer.hidden_norm(g)], -1)

    def rows(self, tokens: Tensor, taps: Tensor, anchors: Tensor, depth: int) -> Rows:
        layer, attention = self.midlayer, self.midlayer.self_attn
        g = self.fuse(taps)  # [B, N, H]
        u = self.inputs(tokens.roll(-1, 1), g)
        context = attention.keys(u, torch.arange(tokens.shape[1], device=tokens.device))
        # The first row of the anchor at n is the context's row n - 1. Deeper rows add keys that only it may see.
        positions, drafted = anchors.nonzero()[:, 1:] - 1, ahead(tokens, anchors, range(depth))
        g, u = ahead(g, anchors, range(-1, 0)), ahead(u, anchors, range(-1, 0))  # [A, 1, ...]
        own_k = own_v = context[0].new_empty(len(g), 0, *context[0].shape[2:])
        hidden = []
        for d in range(depth):
            if d:
                u = self.inputs(drafted[:, d, None], g)
                k, v = attention.keys(u, positions + d)
                own_k, own_v = torch.cat([own_k, k], 1), torch.cat([own_v, v], 1)
            q = attention.queries(u, positions + d)
            g = layer.finish(g, attend_from_anchors(q, context, (own_k, own_v), anchors, causal=True))
            hidden.append(g)
        return Rows(self.norm(torch.cat(hidden, 1)))

    def session(self, rows: int, slots: int) -> Session:
        return EagleSession(self, rows, slots)


class EagleSession(StepSession):
    def __init__(self, drafter: Eagle3, rows: int, slots: int) -> None:
        super().__init__(drafter.vocabulary, len(drafter.embedding))
        self.drafter, self.cache = drafter, SlotCache(rows, slots, drafter.embedding.device)
        self.latest = drafter.norm.weight.new_zeros(rows, 1, drafter.shape.hidden_size)  # output of the anchor's row

    def observe(self, rows: slice, tokens: Tensor, taps: Tensor, counts: Tensor) -> None:
        self.latest[rows] = self._pass(rows, tokens[:, 1:], self.drafter.fuse(taps), only=counts - 1)
        self.cache.commit(rows, counts)

    def first(self, rows: slice, depth: int) -> Tensor:
        self.g = self.latest[rows]
        return self.drafter.head(self.drafter.norm(self.g))

    def next(self, rows: slice, level: Level) -> Tensor:
        self.g = self._pass(rows, level.tokens, level.inherit(self.g), level.offset, level.lineage)
        return self.drafter.head(self.drafter.norm(self.g))

    def move(self, source: int, to: int) -> None:
        self.cache.move(source, to)
        self.latest[to] = self.latest[source]

    def _pass(
        self,
        rows: slice,
        tokens: Tensor,
        g: Tensor,
        offset: int = 0,
        lineage: Tensor | None = None,
        only: Tensor | None = None,
    ) -> Tensor:
        """Caches the keys of [B, N] rows, and returns their outputs [B, N, H], or that of row `only` [B] alone."""
        layer, positions = self.drafter.midlayer, self.cache.open(rows, tokens.shape[1], offset, lineage)
        u = self.drafter.inputs(tokens, g)
        k, v = layer.self_attn.keys(u, positions)
        k, v = self.cache.update(k.transpose(1, 2), v.transpose(1, 2), 0)
        if only is None:
            visible = self.cache.mask()
        else:
            g, u, positions = (x[self.cache.row_index, only[:, None]] for x in (g, u, positions))
            visible = torch.arange(k.shape[2], device=k.device) <= positions[:, None, :, None]
        return layer.finish(g, attend(layer.self_attn.queries(u, positions), k, v, visible))
