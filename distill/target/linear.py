"""Faster paths for frozen layers.

On a CPU, BLAS repacks the weights on every call, which dominates when there are few rows. oneDNN packs them once.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

from distill import hardware
from distill.target.quantization import is_plain

SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")  # as transformers names them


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
        if x.dtype != self.matrix.dtype:
            x = x.to(self.matrix.dtype)
        if self.packed and x.numel():
            return torch.ops.mkldnn._linear_pointwise.default(x, self.matrix, self.bias, "none", [], "")
        return nn.functional.linear(x, self.weight, self.bias)

    __call__ = forward  # a module's own call costs as much as a small product


class SharedLinear(nn.Module):
    """One of several layers that read the same input. The first to be called computes for all, in one product."""

    def __init__(
        self, whole: FrozenLinear, sizes: list[int], index: int, pending: dict[int, tuple[Tensor, Tensor]]
    ) -> None:
        super().__init__()
        self.whole, self.sizes, self.index, self.pending = whole, sizes, index, pending

    @property
    def weight(self) -> Tensor:
        return self.whole.weight.split(self.sizes)[self.index]

    def forward(self, x: Tensor) -> Tensor:
        given, output = self.pending.pop(self.index, (None, x))
        if given is not x:
            parts = [part.contiguous() for part in self.whole(x).split_with_sizes(self.sizes, -1)]
            self.pending.update((index, (x, part)) for index, part in enumerate(parts) if index != self.index)
            return parts[self.index]
        return output

    __call__ = forward


def _packable(weight: Tensor) -> bool:
    on_x86 = weight.device.type == "cpu" and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    native = weight.dtype in (torch.float32, hardware.compute_dtype("auto", weight.device))
    return on_x86 and is_plain(weight) and native


def pack_linears(model: nn.Module, keep: nn.Module | None = None) -> None:
    """Swaps the model's plain linear layers for packed ones, in place. The model can no longer be trained or saved."""
    for parent in [module for module in model.modules() if module._modules]:
        # Quantisers and device maps give a layer a forward pass of its own.
        plain = {name: x for name, x in parent.named_children() if type(x) is nn.Linear and "forward" not in vars(x)}
        layers = {name: x for name, x in plain.items() if x is not keep and _packable(x.weight)}
        for names in SIBLINGS if type(parent).__module__.startswith("transformers.") else ():
            if (
                all(name in layers and layers[name].bias is None for name in names)
                and len({layers[name].in_features for name in names}) == 1
            ):
                weights: list[Tensor] = [layers.pop(name).weight for name in names]
                whole, sizes = FrozenLinear(torch.cat(weights)), [len(weight) for weight in weights]
                pending: dict[int, tuple[Tensor, Tensor]] = {}
                for index, name in enumerate(names):
                    setattr(parent, name, SharedLinear(whole, sizes, index, pending))
        for name, layer in layers.items():
            setattr(parent, name, FrozenLinear(layer.weight, layer.bias))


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
