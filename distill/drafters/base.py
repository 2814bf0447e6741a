"""The training half of the drafter contract.

An *anchor* is the newest committed token: the target has states only for what precedes it. For the anchor at position
`n`, the row at depth `d` (from 0) guesses token `n + 1 + d`, given the true tokens in between.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from distill.drafters.session import Proposer
from distill.settings import DrafterSettings
from distill.target.head import Head
from distill.target.linear import pack_linears
from distill.target.loading import Target
from distill.target.model import LanguageModel, States


@dataclass
class Rows:
    """Logits are `head(hidden) + extra @ extra_weight.T`, but only the fused loss ever forms them."""

    hidden: Tensor  # [A, D, H]
    extra: Tensor | None = None  # [A, D, r]
    extra_weight: Tensor | None = None  # [Vd, r], trained
    confidence: Tensor | None = None  # [A, D] logit of the row's acceptance rate

    def logits(self, head: Head) -> Tensor:
        return self.add_extra(head(self.hidden))

    def add_extra(self, logits: Tensor) -> Tensor:
        if self.extra is None or self.extra_weight is None:
            return logits
        extra, weight = self.extra.flatten(0, -2).to(logits.dtype), self.extra_weight.to(logits.dtype)
        return torch.addmm(logits.flatten(0, -2), extra, weight.T).view_as(logits)

    def part(self, anchors: slice) -> "Rows":
        return Rows(self.hidden[anchors], None if self.extra is None else self.extra[anchors], self.extra_weight)


@dataclass
class Sample:
    """Some of the corpus, to fit a start on. Row `i` is one position, never the first or last few of its example."""

    tokens: Tensor  # [S, 3] the token before the position, at it, and after it
    states: States  # [S, ...] at the position
    next_final: Tensor  # [S, H] final state of the position after
    mass: Tensor  # [V] how often the target says each token
    context: float  # mean length of the examples


class Drafter(nn.Module, Proposer):
    family: ClassVar[str]
    depth_decay: ClassVar[float] = 0.8
    reducible: ClassVar[bool] = True  # whether engines can serve it with a reduced vocabulary at all
    one_pass: ClassVar[bool] = False  # drafts a block at once: it reads its head once, and cannot go beyond its depth
    writes: ClassVar[bool] = False  # whether it can write text without the target
    pretrained: bool = False  # a start that needs a gentle learning rate
    head: Head  # frozen, [Vd, H]
    vocabulary: Tensor | None = None  # [Vd] ascending target ids of the head's rows; None if they are the target's

    @classmethod
    def choose_taps(cls, target: LanguageModel, settings: DrafterSettings) -> tuple[int, ...]:
        """The taps of a new drafter. Refuses settings that do not fit, before anything is generated."""
        return ()

    @classmethod
    @abstractmethod
    def create(cls, target: Target, settings: DrafterSettings, depth: int, sample: Callable[[], Sample]) -> Self:
        """A new drafter with float32 weights, for drafts of `depth` tokens."""

    @abstractmethod
    def rows(self, tokens: Tensor, taps: Tensor, anchors: Tensor, depth: int) -> Rows:
        """`tokens` [B, N], `taps` [B, N, T, H]; `anchors` [B, N] marks A anchors, whose rows come in that order."""

    def choose_anchors(self, candidates: Tensor, depth: int, generator: torch.Generator) -> Tensor:
        """Which of an example's possible anchors, [C] ascending positions, to train on."""
        return candidates

    def adapt(self, sample: Callable[[], Sample]) -> None:
        """Readies a loaded drafter for more training, leaving its logits as they are."""
        self.pretrained = True

    def learned(self) -> dict[str, Tensor]:
        """The state without what is frozen."""
        frozen = {name for name, x in self.named_parameters(remove_duplicate=False) if not x.requires_grad}
        return {name: x for name, x in self.state_dict().items() if name not in frozen}

    def restrict(self, vocabulary: Tensor) -> None:
        """Cuts a full head down to these tokens."""
        self.vocabulary = vocabulary.sort().values
        self.head = self.head.select(self.vocabulary)

    def writer(self) -> LanguageModel:
        """The drafter as a language model, if it `writes`."""
        raise NotImplementedError

    def freeze(self, dtype: torch.dtype, keep: nn.Module | None = None) -> Self:
        """Readies the drafter for decoding, in place. It can no longer be trained or saved."""
        for parameter in self.requires_grad_(False).parameters():  # not the buffers: rotary frequencies stay exact
            parameter.data = parameter.data.to(dtype)
        self.head = self.head.to(dtype)
        pack_linears(self, keep)
        return self


def ahead(values: Tensor, anchors: Tensor, offsets: range) -> Tensor:
    """[B, N, ...] → [A, len(offsets), ...]: the values at these offsets from each anchor, repeating a row's last."""
    row, position = anchors.nonzero(as_tuple=True)
    index = position[:, None] + torch.arange(offsets.start, offsets.stop, device=position.device)
    return values[row[:, None], index.clamp(max=values.shape[1] - 1)]
