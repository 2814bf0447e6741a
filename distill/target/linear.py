"""Faster paths for frozen layers.

On a CPU, BLAS repacks the weights on every call, which dominates when there are few rows. oneDNN packs them once.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

from distill import hardware
from distill.target.quantization import is_plain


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
    return (
        on_x86 and is_plain(weight) and weight.dtype in (torch.float32, hardware.compute_dtype("auto", weight.device))
    )


def pack_linears(model: nn.Module, keep: nn.Module | None = None) -> None:
    """Swaps the model's plain linear layers for packed ones, in place. The model can no longer be trained or saved."""
    for parent in [module for module in model.modules() if module._modules]:
        for name, child in list(parent.named_children()):
            # Quantisers and device maps give a layer a forward pass of its own.
            if (
                type(child) is nn.Linear
                and "forward" not in vars(child)
                and child is not keep
                and _packable(child.weight)
            ):
                setattr(parent, name, FrozenLinear(child.weight, child.bias))


def compile_pointwise(model: nn.Module, **options: Any) -> None:
    """Fuses the small kernels of norms and MLPs. All layers share one compilation, which so takes seconds."""
    for module in model.modules():
        wrapped = any("forward" in vars(part) for part in module.modules())
        if (
            type(module).__name__.endswith(("RMSNorm", "MLP"))
            and not wrapped
            and all(map(is_plain, module.parameters()))
        ):
            module.compile(dynamic=True, **options)
