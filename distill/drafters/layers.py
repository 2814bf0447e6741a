"""What the drafters that read target states share: their shape, their layer, and attention from anchors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from torch.utils.checkpoint import checkpoint

from distill.drafters.base import Drafter, Sample
from distill.errors import DistillError
from distill.settings import DrafterSettings
from distill.target.model import LanguageModel

KeysValues = tuple[Tensor, Tensor]  # each [..., kv heads, d]
START_GAIN = 0.6  # size of a new drafter's final states beside the target's: it has no reason to be as sure
RECOMPUTE_FROM = 2048  # context length from which attention is recomputed in the backward pass, to keep memory linear


@dataclass(frozen=True)
class Shape:
    """Under the names that checkpoints use."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    max_position_embeddings: int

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
            rope_theta=float(max(10_000, target.position_limit**2)),
            max_position_embeddings=target.position_limit,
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
        self.q_proj = nn.Linear(width, shape.num_attention_heads * d, bias=False)
        self.k_proj = nn.Linear(width, shape.num_key_value_heads * d, bias=False)
        self.v_proj = nn.Linear(width, shape.num_key_value_heads * d, bias=False)
        self.o_proj = nn.Linear(shape.num_attention_heads * d, shape.hidden_size, bias=False)
        self.q_norm, self.k_norm = (Norm(d, shape.rms_norm_eps) if normalise else nn.Identity() for _ in "qk")

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        """[..., width] at positions [...] → [..., heads, d]."""
        q = self._heads(self.q_proj(x))
        return rotate(self.q_norm(q), positions, self.shape.rope_theta).to(q.dtype)

    def keys(self, x: Tensor, positions: Tensor) -> KeysValues:
        k, v = self._heads(self.k_proj(x)), self._heads(self.v_proj(x))
        return rotate(self.k_norm(k), positions, self.shape.rope_theta).to(v.dtype), v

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
    """A drafter on the target's states, with the target's embedding and head, both frozen."""

    def __init__(self, target: LanguageModel, shape: Shape, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.taps, self.embedding = shape, taps, target.embedding[: len(target.head)]
        self.target_layers: int = target.config.num_hidden_layers
        self.head = target.head.plain()  # engines give a drafter no bias, scale or softcap
        self.fc = nn.Linear(len(taps) * shape.hidden_size, shape.hidden_size, bias=False)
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
        size = sample.states.taps.flatten(1).float().square().mean(0).sqrt()
        self.feature_scale = (-size.clamp(min=1e-6).log2().round()).exp2()
        return self.feature_scale

    def fuse(self, taps: Tensor) -> Tensor:
        """[..., T, H] → [..., H]."""
        if self.feature_scale is None:
            return self.fc(taps.flatten(-2))
        return linear(taps.flatten(-2), self.fc.weight * self.feature_scale)

    def plain_weights(self) -> dict[str, Tensor]:
        weights = self.state_dict()
        return weights | {"fc.weight": weights["fc.weight"] * weights.pop("feature_scale", 1)}


@cache
def _frequencies(d: int, theta: float, device: torch.device) -> Tensor:
    return 1 / theta ** (torch.arange(0, d, 2, dtype=torch.float32, device=device) / d)


def rotate(x: Tensor, positions: Tensor, theta: float) -> Tensor:
    """Rotate-half RoPE on [..., heads, d] at positions [...], with float32 angles."""
    angles = positions[..., None, None] * _frequencies(x.shape[-1], theta, x.device)
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """q [B, Q, heads, d]; k, v [B, kv heads, N, d]; visible [B, 1, Q, N] → [B, Q, heads, d]."""
    grouped = q.shape[2] != k.shape[1]
    return scaled_dot_product_attention(q.transpose(1, 2), k, v, visible, enable_gqa=grouped).transpose(1, 2)


def attend_from_anchors(q: Tensor, context: KeysValues, own: KeysValues, anchors: Tensor, causal: bool) -> Tensor:
    """Each anchor's queries [A, Q, heads, d] see its example's context [B, N, ...] before it, and its own keys
    [A, S, ...]. If `causal`, the queries are the last Q of those S. Nothing else is visible."""
    queries, own_count = q.shape[1], own[0].shape[1]
    among_own = torch.ones(queries, own_count, dtype=torch.bool, device=q.device)
    if causal:
        among_own = among_own.tril(own_count - queries)
    # A few anchors of one example at a time: no padding, and little of the mask is empty.
    size = max(8, (1024 if q.is_cuda else 128) // max(queries, own_count))
    pieces = [
        (row, part) for row, marks in enumerate(anchors) for part in marks.nonzero()[:, 0].split(size) if len(part)
    ]
    sizes = [len(part) for _, part in pieces]
    keys, values = (x.unbind() for x in context)

    def piece(positions: Tensor, q: Tensor, own_k: Tensor, own_v: Tensor, k: Tensor, v: Tensor) -> Tensor:
        end = int(positions[-1])
        before = torch.arange(end, device=q.device) < positions.repeat_interleave(queries)[:, None]
        visible = torch.cat([before, torch.kron(torch.eye(len(q), dtype=torch.bool, device=q.device), among_own)], 1)
        k, v = (torch.cat([x[:end], y.flatten(0, 1)]).transpose(0, 1)[None] for x, y in ((k, own_k), (v, own_v)))
        return attend(q.flatten(0, 1)[None], k, v, visible[None, None])[0].unflatten(0, (-1, queries))

    attended = []
    for (row, positions), *parts in zip(pieces, *(x.split(sizes) for x in (q, *own)), strict=True):
        inputs = positions, *parts, keys[row], values[row]
        long = anchors.shape[1] >= RECOMPUTE_FROM
        attended.append(checkpoint(piece, *inputs, use_reentrant=False) if long else piece(*inputs))
    return torch.cat(attended)
