"""From examples to padded batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distill.corpus.states import StateSource
from distill.corpus.store import Example
from distill.target.model import States


@dataclass
class Batch:
    tokens: Tensor  # [B, N]
    trained: Tensor  # [B, N]
    states: States  # [B, N, ...]

    @classmethod
    def of(cls, examples: Sequence[Example], source: StateSource) -> "Batch":
        states = source(examples)
        tokens = pad_sequence([example.tokens for example in examples], batch_first=True)
        trained = pad_sequence([example.trained for example in examples], batch_first=True)
        return cls(tokens.to(states.final.device, torch.long), trained.to(states.final.device), states)

    def mark(self, positions: Sequence[Tensor]) -> Tensor:
        """A list of positions per example → [B, N] marks."""
        marks = torch.zeros(self.trained.shape, dtype=torch.bool)
        for row, chosen in zip(marks, positions, strict=True):
            row[chosen] = True
        return marks.to(self.trained.device)


def possible_anchors(example: Example) -> Tensor:
    """The positions that a trained token follows, but for position 0, which no state precedes."""
    return example.trained[2:].nonzero()[:, 0] + 1


def micro_batches(examples: Sequence[Example], most_tokens: int) -> Iterator[list[int]]:
    """Indices of examples of like length, with at most `most_tokens` after padding, unless one alone has more."""
    order = sorted(range(len(examples)), key=lambda index: -len(examples[index]))
    while order:
        count = max(1, most_tokens // len(examples[order[0]]))
        yield order[:count]
        order = order[count:]
