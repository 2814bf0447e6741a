"""Block drafters: a few layers fill in a whole draft at once, attending to the target's states.

DFlash reads a block of the anchor and mask tokens; each mask predicts the token in its own place. In DSpark every slot
predicts the next token, a low-rank Markov head adds what the token before it implies, and a confidence head estimates
how likely the guess is to be accepted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from distill.drafters.attention import KeysValues, attend, attend_from_anchors, within
from distill.drafters.base import Rows, Sample, ahead
from distill.drafters.copying import start_block, start_markov
from distill.drafters.layers import Layer, Norm, Shape, TappedDrafter
from distill.drafters.session import Level, Session, StepSession
from distill.settings import DrafterSettings
from distill.target.cache import SlotCache
from distill.target.loading import Target
from distill.target.model import LanguageModel

ROWS_PER_TOKEN = 1.5  # anchors are sampled to give this many training rows for each token
PART = 2048  # positions of a context whose activations are held at once
# Attends to the context and the block, given: layer, queries, own keys, whether it is causal, earliest position seen.
Look = Callable[[int, Tensor, KeysValues, bool, Tensor | None], Tensor]


@dataclass(frozen=True)
class Block:
    """Under the names that checkpoints use."""

    num_hidden_layers: Annotated[int, Field(ge=1, le=256)]
    block_size: int
    mask_token_id: int
    is_causal: bool | None  # None: sliding layers are, and full ones are not
    sample_from_anchor: bool = False
    markov_rank: Annotated[int, Field(ge=0)] = 0
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = True


class DFlash(TappedDrafter):
    family = "dflash"
    one_pass = True
    markov: ClassVar[bool] = False

    def __init__(self, target: LanguageModel, shape: Shape, taps: tuple[int, ...], block: Block) -> None:
        super().__init__(target, shape, taps)
        self.block, self.idle = block, int(not block.sample_from_anchor)  # slots that predict nothing
        self.max_depth = block.block_size - self.idle
        width, size, rank = shape.hidden_size, len(self.head), block.markov_rank
        self.hidden_norm = Norm(width, shape.rms_norm_eps)
        self.stack = [Layer(shape, width, normalise=True) for _ in range(block.num_hidden_layers)]
        self.layers = nn.ModuleList(self.stack)
        if rank:
            tables = nn.Embedding(size, rank), nn.Embedding(size, rank)
            self.markov_head = nn.ModuleDict({"markov_w1": tables[0], "markov_w2": tables[1]})
            nn.init.zeros_(tables[1].weight)
        if block.enable_confidence_head:
            self.confidence_head = nn.ModuleDict(
                {"proj": nn.Linear(width + rank * block.confidence_head_with_markov, 1)}
            )

    @classmethod
    def create(cls, target: Target, settings: DrafterSettings, depth: int, sample: Callable[[], Sample]) -> Self:
        seen, shape = sample(), Shape.of(target)
        block = Block(
            num_hidden_layers=settings.layers or 2,
            block_size=depth + (not cls.markov),
            mask_token_id=int(seen.mass[: len(target.tokenizer)].argmin()),  # the token that the target uses least
            is_causal=settings.causal,
            sample_from_anchor=cls.markov,
            markov_rank=min(256, shape.hidden_size // 8 // 8 * 8 or 8) * cls.markov,
            enable_confidence_head=cls.markov,
        )
        drafter = cls(target, shape, cls.choose_taps(target, settings), block).to(target.device)
        gain = drafter.fit_start(target, seen)
        if settings.start == "copying":
            start_block(drafter, drafter.stack, seen, gain)
            if cls.markov:
                w1, w2 = drafter.markov_head.parameters()
                start_markov(drafter, w1, w2, seen)
        return drafter

    def choose_anchors(self, candidates: Tensor, depth: int, generator: torch.Generator) -> Tensor:
        count = max(1, round(len(candidates) * ROWS_PER_TOKEN / depth))
        return candidates[torch.randperm(len(candidates), generator=generator)[:count]]

    def restrict(self, vocabulary: Tensor) -> None:
        super().restrict(vocabulary)
        if self.block.markov_rank:
            kept = self.get_parameter("markov_head.markov_w2.weight").detach()[self.vocabulary]
            self.markov_head["markov_w2"] = nn.Embedding.from_pretrained(kept, freeze=False)

    def context(self, taps: Tensor, positions: Tensor) -> list[KeysValues]:
        """Every layer's keys and values of the target's states."""
        c = self.hidden_norm(self.fuse(taps))
        return [layer.self_attn.keys(c, positions) for layer in self.stack]

    def fill(self, anchor: Tensor, position: Tensor, depth: int, look: Look) -> Tensor:
        """[A] anchor tokens at [A] positions → [A, depth, H]."""
        slots = depth + self.idle
        x = self.embedding[pad(anchor[:, None], (0, slots - 1), value=self.block.mask_token_id)]
        positions = position[:, None] + torch.arange(slots, device=position.device)
        for index, layer in enumerate(self.stack):
            u, attention = layer.input_layernorm(x), layer.self_attn
            causal = bool(self.shape.window(index)) if self.block.is_causal is None else self.block.is_causal
            earliest = self.shape.earliest(index, positions[:, :1], positions)
            q, own = attention.queries(u, positions), attention.keys(u, positions)
            x = layer.finish(x, look(index, q, own, causal, earliest))
        return self.norm(x[:, self.idle :])

    def heads(self, z: Tensor, previous: Tensor) -> Rows:
        """Slot states [..., H] and the tokens [...] that precede their guesses."""
        rows = Rows(z)
        if self.block.markov_rank:
            rows.extra = self.markov_head["markov_w1"](previous)
            rows.extra_weight = self.get_parameter("markov_head.markov_w2.weight")
        if self.block.enable_confidence_head:
            features = (
                z
                if rows.extra is None or not self.block.confidence_head_with_markov
                else torch.cat([z, rows.extra], -1)
            )
            rows.confidence = self.confidence_head["proj"](features.detach()).squeeze(-1)
        return rows

    def rows(self, tokens: Tensor, taps: Tensor, anchors: Tensor, depth: int) -> Rows:
        context = self._training_context(taps, torch.arange(tokens.shape[1], device=tokens.device))

        def look(layer: int, q: Tensor, own: KeysValues, causal: bool, earliest: Tensor | None) -> Tensor:
            return attend_from_anchors(q, context[layer], own, anchors, causal, earliest)

        z = self.fill(tokens[anchors], anchors.nonzero()[:, 1], depth, look)
        return self.heads(z, ahead(tokens, anchors, range(depth)))

    def _training_context(self, taps: Tensor, positions: Tensor) -> list[KeysValues]:
        """A long one keeps only its keys and values, and computes what led to them again, a part at a time."""
        if len(positions) <= PART:
            return self.context(taps, positions)
        inputs = zip(taps.split(PART, 1), positions.split(PART), strict=True)
        parts = [checkpoint(self.context, *part, use_reentrant=False) for part in inputs]
        layers = (zip(*layer, strict=True) for layer in zip(*parts, strict=True))
        return [(torch.cat(keys, 1), torch.cat(values, 1)) for keys, values in layers]

    def session(self, rows: int, slots: int) -> Session:
        return BlockSession(self, rows, slots)


class DSpark(DFlash):
    family = "dspark"
    markov = True


class BlockSession(StepSession):
    def __init__(self, drafter: DFlash, rows: int, slots: int) -> None:
        super().__init__(drafter.vocabulary, len(drafter.embedding))
        self.drafter, self.cache = drafter, SlotCache(rows, slots, drafter.embedding.device)
        self.anchor = torch.zeros_like(self.cache.length)

    def observe(self, rows: slice, tokens: Tensor, taps: Tensor, counts: Tensor) -> None:
        for layer, (k, v) in enumerate(self.drafter.context(taps, self.cache.open(rows, taps.shape[1]))):
            self.cache.update(k.transpose(1, 2), v.transpose(1, 2), layer)
        self.cache.commit(rows, counts)
        self.anchor[rows] = tokens.gather(1, counts[:, None])[:, 0]

    def first(self, rows: slice, depth: int) -> Tensor:
        drafter, cache = self.drafter, self.cache
        positions = cache.open(rows, depth + drafter.idle)
        mask = cache.mask()

        def look(layer: int, q: Tensor, own: KeysValues, causal: bool, earliest: Tensor | None) -> Tensor:
            visible = within(mask if causal else mask[:, :, -1:], earliest)
            return attend(q, *cache.update(own[0].transpose(1, 2), own[1].transpose(1, 2), layer), visible)

        self.z = drafter.fill(self.anchor[rows], positions[:, 0], depth, look)
        self.logits = drafter.head(self.z)  # [B, depth, Vd], in one pass over the head
        return self.next(rows, Level(-1, self.anchor[rows, None]))

    def next(self, rows: slice, level: Level) -> Tensor:
        z, logits = (x[:, level.index + 1, None].expand(*level.tokens.shape, -1) for x in (self.z, self.logits))
        heads = self.drafter.heads(z, level.tokens)
        self.acceptance = None if heads.confidence is None else heads.confidence.float().sigmoid()
        return heads.add_extra(logits)

    def move(self, source: int, to: int) -> None:
        self.cache.move(source, to)
        self.anchor[to] = self.anchor[source]
