"""The function from a final hidden state to logits."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from distill.target.linear import FrozenLinear
from distill.target.quantization import is_plain


@dataclass(frozen=True, eq=False)
class Head:
    """A frozen output layer: `softcap · tanh(scale · (state @ weight.T + bias) / softcap)`."""

    weight: Tensor  # [V, H]
    bias: Tensor | None = None  # [V]
    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, state: Tensor) -> Tensor:
        """[..., H] → [..., V], differentiable in `state`."""
        logits = _Product.apply(state, self) if state.requires_grad else self._linear(state)
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def __len__(self) -> int:
        return len(self.weight)

    @cached_property
    def _linear(self) -> FrozenLinear:
        return FrozenLinear(self.weight, self.bias)

    @cached_property
    def _transposed(self) -> FrozenLinear:
        return FrozenLinear(self.weight.T)

    def plain(self) -> "Head":
        """The weight alone."""
        return self if self.bias is None and self.scale == 1 and self.softcap is None else Head(self.weight)

    def select(self, rows: Tensor) -> "Head":
        return replace(self, weight=self.weight[rows], bias=None if self.bias is None else self.bias[rows])

    def to(self, dtype: torch.dtype) -> "Head":
        if dtype == self.weight.dtype:
            return self
        return replace(self, weight=self.weight.to(dtype), bias=None if self.bias is None else self.bias.to(dtype))


class _Product(torch.autograd.Function):
    """Takes the packed weights both ways."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, head: Head) -> Tensor:
        ctx.head = head
        return head._linear(state)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.head._transposed(gradient), None


@torch.no_grad()
def find_head(model: Any) -> Head:
    """Measures what the model does after its output layer, by feeding it one tiny and one huge logit.

    Architectures name their scale and softcap in a dozen ways; their effect is always the same.
    """
    layer, device = model.get_output_embeddings(), model.get_input_embeddings().weight.device
    tiny, huge = 2.0**-12, 2.0**24

    def inject(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        probe = torch.full_like(output, tiny, dtype=torch.float64)
        probe[:, -1] = huge
        return probe

    with layer.register_forward_hook(inject):
        logits = model(torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False).logits
    scale, top = float(logits[0, 0].max()) / tiny, float(logits[0, -1].max())
    width = logits.shape[-1]  # some models cut padding off their logits
    weight, bias = _weights(layer, model.get_input_embeddings().weight)
    return Head(
        weight.detach()[:width].to(device),
        None if bias is None else bias.detach()[:width].to(device),
        float(f"{scale:.7g}"),
        top if top < scale * huge / 2 else None,
    )


def _weights(layer: Any, embedding: Tensor) -> tuple[Tensor, Tensor | None]:
    """A layer that is quantised, adapted or offloaded shows its weights by what it does to the unit vectors."""
    if type(layer) is nn.Linear and is_plain(layer.weight) and not layer.weight.is_meta:
        return layer.weight, layer.bias
    units = torch.eye(layer.in_features, dtype=embedding.dtype, device=embedding.device)
    bias = layer(torch.zeros_like(units[:1]))[0]
    return (layer(units) - bias).T.contiguous(), bias if bias.any() else None
