"""What the drafters that read target states share: their shape and their layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from distill.drafters.attention import KeysValues
from distill.drafters.base import Drafter, Sample
from distill.errors import DistillError
from distill.settings import DrafterSettings
from distill.settings.base import Count, Positive
from distill.target.model import LanguageModel

RopeScaling = tuple[tuple[str, Any], ...]  # the items of `rope_scaling`, to be hashable
START_GAIN = 0.6  # size of a new drafter's final states beside the target's: it has no reason to be as sure


@dataclass(frozen=True)
class Shape:
    """Under the names that checkpoints use."""

    hidden_size: Count
    intermediate_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    rms_norm_eps: Positive
    rope_theta: Positive
    max_position_embeddings: Count
    # Only imported drafters set the rest.
    rope_scaling: RopeScaling = ()
    attention_bias: bool = False
    windows: tuple[Count | None, ...] = ()  # of each layer, if any of them slides
    window_from_anchor: bool = False  # as speculators trains: a window stays put while the draft goes on

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def earliest(self, layer: int, anchor: Tensor, positions: Tensor) -> Tensor | None:
        """The first position that queries at `positions` [A, Q] see, in drafts from `anchor` [A, 1]; None for all."""
        if (window := self.window(layer)) is None:
            return None
        first = (anchor - window).expand_as(positions) if self.window_from_anchor else positions - window + 1
        return first.minimum(anchor).clamp(min=0)

    @classmethod
    def of(cls, target: LanguageModel) -> Self:
        """The target's own heads where engines can run them in a drafter; otherwise the nearest that they can."""
        width = target.head.weight.shape[1]
        heads, kv_heads, d = target.attention
        if width % heads or d % 4 or (d not in (64, 128) and width >= 256):
            kv_width, d = kv_heads * d, 128 if d >= 128 and width % 128 == 0 else min(64, width // 8 * 4)
            heads = _divisor(width, width // d)
            kv_heads = _divisor(heads, kv_width // d)  # SGLang budgets a drafter's cache as one target layer's
        return cls(
            hidden_size=width,
            intermediate_size=-(-int(width * 8 / 3) // 128) * 128,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=d,
            rms_norm_eps=1e-6,
            # With this base the slower half of the rotary dimensions turns less than a radian over the target's whole
            # context, so that it can match tokens at any distance.
            rope_theta=float(max(10_000, target.served_positions**2)),
            max_position_embeddings=target.served_positions,
        )


def _divisor(number: int, at_most: int) -> int:
    return max(n for n in range(1, max(1, at_most) + 1) if number % n == 0)


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)
        # On a CPU the stock norm is a dozen float32 passes; this makes half as many, in the dtype of `x`.
        square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float().square() / x.shape[-1]
        return x * (square + self.eps).rsqrt().to(x.dtype) * self.weight.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape, width: int, normalise: bool) -> None:
        super().__init__()
        self.shape, d = shape, shape.head_dim
        self.q_proj = nn.Linear(width, shape.num_attention_heads * d, shape.attention_bias)
        self.k_proj = nn.Linear(width, shape.num_key_value_heads * d, shape.attention_bias)
        self.v_proj = nn.Linear(width, shape.num_key_value_heads * d, shape.attention_bias)
        self.o_proj = nn.Linear(shape.num_attention_heads * d, shape.hidden_size, shape.attention_bias)
        self.q_norm, self.k_norm = (Norm(d, shape.rms_norm_eps) if normalise else nn.Identity() for _ in "qk")

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        """[..., width] at positions [...] → [..., heads, d]."""
        q = self._heads(self.q_proj(x))
        return rotate(self.q_norm(q), positions, self.shape.rope_theta, self.shape.rope_scaling).to(q.dtype)

    def keys(self, x: Tensor, positions: Tensor) -> KeysValues:
        k, v = self._heads(self.k_proj(x)), self._heads(self.v_proj(x))
        return rotate(self.k_norm(k), positions, self.shape.rope_theta, self.shape.rope_scaling).to(v.dtype), v

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.shape.head_dim))


class MLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    """A decoder layer whose caller does the attending, against a batch in training and a cache in decoding."""

    def __init__(self, shape: Shape, width: int, normalise: bool) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.hidden_size, shape.rms_norm_eps)
        self.self_attn = Attention(shape, width, normalise)
        self.post_attention_layernorm = Norm(shape.hidden_size, shape.rms_norm_eps)
        self.mlp = MLP(shape)

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        a = residual + self.self_attn.o_proj(attended.flatten(-2))
        return a + self.mlp(self.post_attention_layernorm(a))


class TappedDrafter(Drafter):
    """A drafter on the target's states, with a frozen embedding and head: the target's, or an import's own."""

    own_embedding = own_head = False

    def __init__(self, target: LanguageModel, shape: Shape, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.taps, self.embedding = shape, taps, target.embedding[: len(target.head)]
        self.target_layers: int = target.config.num_hidden_layers
        self.head = target.head.plain()  # engines give a drafter no bias, scale or softcap
        self.fc = nn.Linear(len(taps) * target.head.weight.shape[1], shape.hidden_size, bias=False)
        self.norm = Norm(shape.hidden_size, shape.rms_norm_eps)
        # Training sees every input of `fc` at unit size. Checkpoints have the scales folded into its weight.
        self.feature_scale: Tensor | None
        self.register_buffer("feature_scale", None)

    @classmethod
    def choose_taps(cls, target: LanguageModel, settings: DrafterSettings) -> tuple[int, ...]:
        last = target.config.num_hidden_layers - 1
        taps = tuple(settings.taps or (min(2, last // 3) or 1, (last + 1) // 2, last))
        if not 1 <= min(taps) <= max(taps) <= last or list(taps) != sorted(set(taps)):
            raise DistillError(
                f"Taps must be different layers from 1 to {last}, in ascending order, not {list(taps)}. "
                "A target with fewer than four layers needs `drafter.family=standalone`."
            )
        return taps

    def adapt(self, sample: Callable[[], Sample]) -> None:
        super().adapt(sample)
        self.fc.weight.data /= self._fit_scale(sample())

    def fit_start(self, target: LanguageModel, sample: Sample) -> float:
        """Sizes the input of `fc` and the final norm. Returns the norm's gain."""
        self._fit_scale(sample)
        gain = START_GAIN * target.head.scale * float(sample.states.final.float().square().mean().sqrt())
        self.norm.weight.data.fill_(gain)
        return gain

    def _fit_scale(self, sample: Sample) -> Tensor:
        """The scales are powers of two, so that folding them into `fc` and out again is exact."""
        size = self.features(sample.states.taps.float()).detach().square().mean(0).sqrt()
        self.feature_scale = (-size.clamp(min=1e-6).log2().round()).exp2()
        return self.feature_scale

    def features(self, taps: Tensor) -> Tensor:
        """[..., T, H] → [..., TH], the input of `fc`."""
        return taps.flatten(-2)

    def fuse(self, taps: Tensor) -> Tensor:
        """[..., T, H] → [..., H]."""
        if self.feature_scale is None:
            return self.fc(self.features(taps))
        return linear(self.features(taps), self.fc.weight * self.feature_scale)

    def plain_weights(self) -> dict[str, Tensor]:
        weights = self.state_dict()
        return weights | {"fc.weight": weights["fc.weight"] * weights.pop("feature_scale", 1)}


@cache
def frequencies(d: int, theta: float, scaling: RopeScaling, device: torch.device) -> tuple[Tensor, float]:
    """[d/2] radians a position, and the gain that YaRN gives queries and keys."""
    if not scaling:
        return 1 / theta ** (torch.arange(0, d, 2, dtype=torch.float32, device=device) / d), 1.0
    rope = dict(scaling, rope_theta=theta)
    limit = int(rope["factor"] * rope["original_max_position_embeddings"]) if rope["rope_type"] != "linear" else 1
    config = LlamaConfig(head_dim=d, rope_parameters=rope, max_position_embeddings=limit)
    turns, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return turns.to(device), gain


def rotate(x: Tensor, positions: Tensor, theta: float, scaling: RopeScaling = ()) -> Tensor:
    """Rotate-half RoPE on [..., heads, d] at positions [...], with float32 angles."""
    turns, gain = frequencies(x.shape[-1], theta, scaling, x.device)
    angles = positions[..., None, None] * turns
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    return rotated if gain == 1 else rotated * gain
