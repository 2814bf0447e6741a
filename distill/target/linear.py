"""A faster matrix path for frozen weights on a CPU.

BLAS repacks the weights on every call, which dominates when there are few rows. oneDNN packs them once.
"""

import platform

import torch
from torch import Tensor, nn

from distill import hardware


class FrozenLinear(nn.Module):
    """`x @ weight.T + bias` without gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.packed = _packable(weight)
        self.bias = None if bias is None else bias.detach()
        self.matrix = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16) if self.packed else weight.detach()

    @property
    def weight(self) -> Tensor:
        return self.matrix.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.matrix.dtype)
        if self.packed and x.numel():
            return torch.ops.mkldnn._linear_pointwise.default(x, self.matrix, self.bias, "none", [], "")
        return nn.functional.linear(x, self.weight, self.bias)


def _packable(weight: Tensor) -> bool:
    on_x86 = weight.device.type == "cpu" and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    plain = type(weight) in (Tensor, nn.Parameter)  # quantised weights are subclasses
    return on_x86 and plain and weight.dtype in (torch.float32, hardware.compute_dtype("auto", weight.device))


def pack_linears(model: nn.Module, keep: nn.Module | None = None) -> None:
    """Swaps the model's plain linear layers for packed ones, in place. The model can no longer be trained or saved."""
    for parent in [module for module in model.modules() if module._modules]:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear and child is not keep and _packable(child.weight):
                setattr(parent, name, FrozenLinear(child.weight, child.bias))
