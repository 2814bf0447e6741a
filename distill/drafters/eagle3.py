"""EAGLE-3 (Li et al., arXiv 2503.01840): one layer on three fused target states, unrolled on its own.

The row at position `t` pairs a state `g` with token `t + 1`, and predicts token `t + 2`. `g` is the target's fused
state where the target has one, and the layer's own previous output beyond.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from distill.drafters.attention import attend, attend_from_anchors, within
from distill.drafters.base import Rows, Sample, ahead
from distill.drafters.copying import start_eagle3
from distill.drafters.layers import Layer, Norm, Shape, TappedDrafter
from distill.drafters.session import Level, Session, StepSession
from distill.errors import DistillError
from distill.settings import DrafterSettings
from distill.target.cache import SlotCache
from distill.target.loading import Target
from distill.target.model import LanguageModel


@dataclass(frozen=True)
class Norms:
    """The norms that imported drafters may add, under the names that checkpoints use."""

    norm_before_fc: bool = False  # of all taps together
    fc_norm: bool = False  # of each tap
    norm_before_residual: bool = False  # the residual starts from the normalised `g`
    norm_output: bool = False  # the next step gets the output after the final norm
    qk_norm: bool = False


PLAIN = Norms()


class EagleLayer(Layer):
    def __init__(self, shape: Shape, normalise: bool) -> None:
        super().__init__(shape, 2 * shape.hidden_size, normalise)
        self.hidden_norm = Norm(shape.hidden_size, shape.rms_norm_eps)


class Eagle3(TappedDrafter):
    family = "eagle3"

    def __init__(self, target: LanguageModel, shape: Shape, taps: tuple[int, ...], norms: Norms = PLAIN) -> None:
        super().__init__(target, shape, taps)
        self.norms, self.midlayer = norms, EagleLayer(shape, norms.qk_norm)
        width, eps = self.fc.in_features, shape.rms_norm_eps
        self.input_norm = Norm(width, eps) if norms.norm_before_fc else None
        self.fc_norm = nn.ModuleList(Norm(width // len(taps), eps) for _ in taps) if norms.fc_norm else None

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

    def features(self, taps: Tensor) -> Tensor:
        if self.input_norm is not None:
            taps = self.input_norm(taps.flatten(-2)).view_as(taps)
        if self.fc_norm is not None:
            taps = torch.stack([norm(tap) for norm, tap in zip(self.fc_norm, taps.unbind(-2), strict=True)], -2)
        return taps.flatten(-2)

    def inputs(self, tokens: Tensor, g: Tensor) -> Tensor:
        """[...] tokens and [..., H] states → [..., 2H]."""
        return torch.cat([self.midlayer.input_layernorm(self.embedding[tokens]), self.midlayer.hidden_norm(g)], -1)

    def finish(self, g: Tensor, u: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """The rest of the layer: the next step's `g`, and the input of the head."""
        h = self.midlayer.finish(u.chunk(2, -1)[1] if self.norms.norm_before_residual else g, attended)
        z = self.norm(h)
        return z if self.norms.norm_output else h, z

    def rows(self, tokens: Tensor, taps: Tensor, anchors: Tensor, depth: int) -> Rows:
        attention = self.midlayer.self_attn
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
            q, earliest = attention.queries(u, positions + d), self.shape.earliest(0, positions + 1, positions + d)
            g, z = self.finish(g, u, attend_from_anchors(q, context, (own_k, own_v), anchors, True, earliest))
            hidden.append(z)
        return Rows(torch.cat(hidden, 1))

    def session(self, rows: int, slots: int) -> Session:
        return EagleSession(self, rows, slots)


class EagleSession(StepSession):
    def __init__(self, drafter: Eagle3, rows: int, slots: int) -> None:
        super().__init__(drafter.vocabulary, len(drafter.embedding))
        self.drafter, self.cache = drafter, SlotCache(rows, slots, drafter.embedding.device)
        self.latest = drafter.norm.weight.new_zeros(2, rows, 1, drafter.shape.hidden_size)  # of the anchor's row

    def observe(self, rows: slice, tokens: Tensor, taps: Tensor, counts: Tensor) -> None:
        self.latest[:, rows] = torch.stack(self._pass(rows, tokens[:, 1:], self.drafter.fuse(taps), only=counts - 1))
        self.cache.commit(rows, counts)

    def first(self, rows: slice, depth: int) -> Tensor:
        self.g, z = self.latest[:, rows]
        return self.drafter.head(z)

    def next(self, rows: slice, level: Level) -> Tensor:
        self.g, z = self._pass(rows, level.tokens, level.inherit(self.g), level.offset, level.lineage)
        return self.drafter.head(z)

    def move(self, source: int, to: int) -> None:
        self.cache.move(source, to)
        self.latest[:, to] = self.latest[:, source]

    def _pass(
        self,
        rows: slice,
        tokens: Tensor,
        g: Tensor,
        offset: int = 0,
        lineage: Tensor | None = None,
        only: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Caches the keys of [B, N] rows, and returns their two outputs [B, N, H], or those of row `only` [B]."""
        layer, positions = self.drafter.midlayer, self.cache.open(rows, tokens.shape[1], offset, lineage)
        u = self.drafter.inputs(tokens, g)
        k, v = layer.self_attn.keys(u, positions)
        k, v = self.cache.update(k.transpose(1, 2), v.transpose(1, 2), 0)
        if only is None:
            visible, anchor = self.cache.mask(), self.cache.length[rows, None]
        else:
            g, u, positions = (x[self.cache.row_index, only[:, None]] for x in (g, u, positions))
            visible, anchor = torch.arange(k.shape[2], device=k.device) <= positions[:, None, :, None], positions + 1
        visible = within(visible, self.drafter.shape.earliest(0, anchor, positions))
        return self.drafter.finish(g, u, attend(layer.self_attn.queries(u, positions), k, v, visible))
