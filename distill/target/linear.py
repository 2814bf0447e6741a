"""Faster paths for frozen layers.

On a CPU, BLAS repacks the weights on every call, which dominates when there are few rows. oneDNN packs them once.
"""

import inspect
import os
import platform
from typing import Any

import torch
from torch import Tensor, nn

from distill import hardware
from distill.target.quantization import is_plain

FEW_NUMBERS = 16_384  # up to which calling a kernel costs more than running it
SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")  # as transformers names them

# oneDNN keeps a kernel for each shape that it meets, and its 1,024 take up to a gigabyte. Tuning takes turns with 120.
for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(variable, "256")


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


class FrozenNorm(nn.Module):
    """An RMS norm in one call."""

    def __init__(self, gain: Tensor, eps: float) -> None:
        super().__init__()
        self.gain, self.twice, self.eps = gain, torch.cat([gain, gain]), eps
        self.weight = nn.Parameter(gain, requires_grad=False)  # the same memory; a parameter is slow to look up

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() > FEW_NUMBERS or x.dtype != self.gain.dtype:
            return torch.rms_norm(x, self.gain.shape, self.gain, self.eps)
        # On a CPU only the layer norm is one kernel. Beside its negative, a row has a mean of 0.
        both = torch.layer_norm(torch.cat([x, -x], -1), self.twice.shape, self.twice, None, self.eps)
        return both.narrow_copy(-1, 0, x.shape[-1])

    __call__ = forward


@torch.no_grad()
def fuse_norms(model: nn.Module) -> None:
    """Swaps the norms that are found to compute the plain formula."""
    for name, norm in list(model.named_modules()):
        gain, eps = norm._parameters.get("weight"), getattr(norm, "variance_epsilon", None)
        alone = list(inspect.signature(norm.forward).parameters) == ["hidden_states"] and not norm._forward_hooks
        if eps and alone and gain is not None and gain.ndim == 1 and _packable(gain) and "forward" not in vars(norm):
            fused, x = FrozenNorm(gain.detach(), eps), torch.linspace(-1, 2, len(gain)).to(gain)[None, None]
            if torch.allclose(fused(x), norm(x), rtol=4 * torch.finfo(gain.dtype).eps, atol=1e-6):
                model.set_submodule(name, fused)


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
