"""A start in closed form: attention heads that already copy from the context.

A drafter with random weights spends its first millions of tokens learning to find where the current token occurred
before and what followed it. A few regressions on a sample of the corpus set that up at once. The results are ordinary
weights, and all of them go on to be trained.

Matrices here act on row vectors, `y = x @ M`: they are the transposes of the layers' weights.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, rms_norm

from distill.drafters.base import Sample
from distill.drafters.layers import Layer, TappedDrafter

LEXICON_ROWS = 16_384
RANDOM_SHARE = 0.3  # how much the parts that stay random write into the residual, against their usual start
CODE_SIZE = 0.5  # of the token's code in EAGLE-3's state, beside the last tap
MATCH_MARGIN = 4.5  # attention logit of a matching token, beyond the logarithm of the number of its rivals
COPY_LOGITS = 7.0  # what a full match adds to the logit of the token that followed
BLOCK_RESIDUAL = 3.0  # size of a block drafter's residual, in embeddings
MATCH_GAIN, NEAR_GAIN = 1.6, 3.0  # a block drafter's queries are normalised, so their gain sets the sharpness
MARKOV_SHARE = 0.5  # of the fitted bigram logits, since the slot's own state predicts some of the same


@dataclass
class Lexicon:
    """Linear maps from a normalised embedding to what attention heads need, cut into S slices of one head each."""

    code: Tensor  # [H, S, d/2] numbers that tell tokens apart, for queries and keys
    value: Tensor  # [H, S, d] the part of the embedding that says most about the token's row in the head
    push: Tensor  # [S, d, H] from values to a final state that raises that token's logit by 1
    constant: Tensor  # [H] a direction along which all embeddings lie about equally far
    heads: range  # the first query head of each slice

    @classmethod
    def of(cls, drafter: TappedDrafter, mass: Tensor) -> "Lexicon":
        shape = drafter.shape
        d, count = shape.head_dim, shape.num_attention_heads
        stride = count // shape.num_key_value_heads if count > shape.num_key_value_heads else min(3, count)
        slices = max(1, min(count // stride, shape.hidden_size // 2 // d))
        tokens = torch.multinomial(mass.sqrt(), LEXICON_ROWS, replacement=True)
        e, rows = _unit(drafter.embedding[tokens]), drafter.head.weight[tokens].float()
        rows = rows - rows.mean(0)
        constant = normalize(e.mean(0), dim=0)
        centre = torch.eye(len(constant), device=e.device) - constant.outer(constant)  # a layer has no bias to do it
        spread, directions = _principal(e @ centre)
        whiten = centre @ directions[:, :-1] / spread[:-1]
        code = whiten @ _rotation(whiten.T)[:, : slices * d // 2]
        # Regression onto the head's own rows is what makes this work when the head is not the embedding.
        value = whiten @ torch.linalg.svd((e @ whiten).T @ rows, full_matrices=False).U[:, : slices * d]
        spread, directions = _principal(rows)
        push = _ridge(e @ value, rows @ (directions / spread) @ directions.T)
        push /= (e @ value @ push * rows).sum(1).mean()
        parts = code.unflatten(1, (slices, -1)), value.unflatten(1, (slices, -1)), push.unflatten(0, (slices, -1))
        return cls(*parts, constant, range(0, slices * stride, stride))


class Heads:
    """A layer's attention weights by head, to be written in place."""

    def __init__(self, layer: Layer, scale: float) -> None:
        """What stays random writes `scale` times as much into the residual as it would."""
        attention, shape = layer.self_attn, layer.self_attn.shape
        d, self.group = shape.head_dim, shape.num_attention_heads // shape.num_key_value_heads
        self.q, self.k, self.v = (
            p.weight.unflatten(0, (-1, d)).mT for p in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        self.o = attention.o_proj.weight.mul_(scale).T.unflatten(
            0, (-1, d)
        )  # q, k, v: [heads, in, d]; o: [heads, d, H]
        layer.mlp.down_proj.weight.mul_(scale)
        # The slower half of the rotary dimensions hardly turns, so it matches content at any distance.
        self.fast, self.slow = torch.arange(d).view(2, 2, -1).transpose(0, 1).flatten(1)

    def set(self, head: int, dims: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor) -> None:
        self.q[head] = 0
        self.q[head][:, dims], self.k[head // self.group][:, dims] = query, key
        self.v[head // self.group], self.o[head] = value, out


@torch.no_grad()
def start_eagle3(drafter: TappedDrafter, layer: Layer, sample: Sample, gain: float) -> None:
    """`fc` passes the last tap through and adds a code of its token. In each slice, one head looks for earlier rows
    with the code of the current token and pushes the token that followed there; a second fetches the current token,
    which the residual otherwise lacks, and adds what usually follows it."""
    lexicon, heads, width = Lexicon.of(drafter, sample.mass), Heads(layer, RANDOM_SHARE), drafter.shape.hidden_size
    f = sample.states.taps.flatten(1).float()
    _, current, following = _unit(drafter.embedding[sample.tokens]).unbind(1)
    code, value = lexicon.code.flatten(1), lexicon.value.flatten(1)

    last = f[:, -width:]
    spare = _principal(last)[1][:, -code.shape[1] :]  # the directions that the last tap uses least
    fc = CODE_SIZE * _read(drafter, f, current @ code) @ spare.T
    fc[-width:] += (torch.eye(width, device=f.device) - spare @ spare.T) / _rms(last)
    _set_fc(drafter, fc)
    g = f @ fc
    found = (spare * _rms(g) / CODE_SIZE).view_as(lexicon.code)  # normalised g → the code of its token
    usual = _ridge(following @ value, sample.next_final.float() / _rms(sample.next_final) - g).view_as(lexicon.push)

    def embedding(matrix: Tensor) -> Tensor:  # the layer's input is the embedding, then the state
        return torch.cat([matrix, torch.zeros_like(matrix)])

    sharp = ((MATCH_MARGIN + math.log(sample.context)) * 2 / drafter.shape.head_dim**0.5) ** 0.5
    for s, head in enumerate(lexicon.heads):
        asked, carried = embedding(sharp * lexicon.code[:, s]), embedding(lexicon.value[:, s])
        offered = embedding(sharp * found[:, s]).roll(width, 0)
        heads.set(head, heads.slow, asked, offered, carried, lexicon.push[s] * COPY_LOGITS / gain)
        if head + 1 < len(heads.q):
            heads.set(head + 1, heads.fast, asked, asked, carried, usual[s])


@torch.no_grad()
def start_block(drafter: TappedDrafter, layers: list[Layer], sample: Sample, gain: float) -> None:
    """`fc` writes four things into the context: a constant, a code of the previous token, the token itself, and the
    main directions of the last tap. In the first layer the anchor looks for positions that its own token preceded,
    and pushes the token there. In the second, every slot fetches the newest state, and adds what usually follows."""
    lexicon, shape = Lexicon.of(drafter, sample.mass), drafter.shape
    f, width = sample.states.taps.flatten(1).float(), shape.hidden_size
    previous, current, _ = _unit(drafter.embedding[sample.tokens]).unbind(1)
    code, value = lexicon.code.flatten(1), lexicon.value.flatten(1)

    last = _unit(f[:, -width:])
    last = last - last.mean(0)
    spread, directions = _principal(last)
    summary = (last @ directions / (spread * spread[0] / 4).sqrt())[:, : max(0, width - 1 - 3 * code.shape[1])]
    parts = [torch.full_like(f[:, :1], width**0.5 / 4), previous @ code, current @ value, summary / _rms(summary)]
    # The constant lies opposite the embeddings' own, so that a slot never takes itself for the newest state.
    basis = _rotation(f.T[:width], first=-lexicon.constant)
    fc = _read(drafter, f, torch.cat(parts, 1)[:, :width]) @ basis.T
    _set_fc(drafter, fc)
    c = _unit(f @ fc)
    sizes = [1, code.shape[1], value.shape[1]]
    one, preceded, token, state = (basis * _rms(f @ fc)).split([*sizes, width - sum(sizes)], 1)

    size = BLOCK_RESIDUAL * _rms(drafter.embedding[sample.tokens])  # of the residual, which starts as a raw embedding
    first, *later = (Heads(layer, RANDOM_SHARE * size) for layer in layers)
    push = lexicon.push - (lexicon.push @ lexicon.constant)[..., None] * lexicon.constant
    for s, head in enumerate(lexicon.heads):
        first.k[head // first.group] *= 0.5
        key, carried = preceded.view_as(lexicon.code)[:, s], token.view_as(lexicon.value)[:, s]
        first.set(head, first.slow, lexicon.code[:, s], key, carried, push[s] * COPY_LOGITS * size / gain)
    layers[0].self_attn.get_parameter("q_norm.weight")[first.slow] = MATCH_GAIN
    if later:
        second, kept = later[0], torch.zeros_like(value)
        kept[:, : state.shape[1]] = state[:, : value.shape[1]]
        usual = _ridge(c @ kept, sample.next_final.float() / _rms(sample.next_final)).view_as(lexicon.push)
        near = second.fast[: max(1, shape.head_dim // 12)]  # these turn fast enough to favour the nearest position
        for s, head in enumerate(lexicon.heads):
            query, key = (x.expand(-1, len(near)) for x in (lexicon.constant[:, None], one))
            second.set(head, near, query, key, kept.view_as(lexicon.value)[:, s], usual[s] * size)
        layers[1].self_attn.get_parameter("q_norm.weight")[near] = NEAR_GAIN


@torch.no_grad()
def start_markov(drafter: TappedDrafter, w1: Tensor, w2: Tensor, sample: Sample) -> None:
    """`w1` describes a token by its embedding's main directions; `w2` gives the logits that usually follow those."""
    e = _unit(drafter.embedding)
    seen = e[sample.tokens[:, 1]]
    spread, directions = _principal(seen - seen.mean(0))
    w1.copy_((e - seen.mean(0)) @ (directions / spread)[:, : w1.shape[1]])
    following = sample.states.final.float()
    usual = _ridge(w1[sample.tokens[:, 1]], following - following.mean(0))
    w2.copy_(MARKOV_SHARE * drafter.head.weight.float() @ usual.T)


def _read(drafter: TappedDrafter, f: Tensor, wanted: Tensor) -> Tensor:
    """The linear map from the taps [S, TH] that best gives `wanted`."""
    assert drafter.feature_scale is not None
    return _ridge(f * drafter.feature_scale, wanted, 1e-3) * drafter.feature_scale[:, None]


def _set_fc(drafter: TappedDrafter, fc: Tensor) -> None:
    assert drafter.feature_scale is not None
    drafter.fc.weight.copy_(fc.T / drafter.feature_scale)


def _ridge(x: Tensor, y: Tensor, strength: float = 1e-2) -> Tensor:
    gram = x.T @ x
    gram.diagonal().add_(strength * gram.diagonal().mean() + 1e-12)
    return torch.linalg.solve(gram, x.T @ y)


def _principal(x: Tensor) -> tuple[Tensor, Tensor]:
    """The spread of the rows of `x` along their principal directions, widest first, and those directions."""
    variances, directions = torch.linalg.eigh(x.T @ x / len(x))
    return variances.flip(0).clamp(min=1e-6 * float(variances[-1]) + 1e-20).sqrt(), directions.flip(1)


def _rotation(like: Tensor, first: Tensor | None = None) -> Tensor:
    """A random orthonormal basis with as many rows as `like`, whose first column may be given."""
    random = torch.randn(len(like), len(like), device=like.device)
    if first is not None:
        random[:, 0] = first
    q, r = torch.linalg.qr(random)
    return q * r.diagonal().sign()


def _unit(x: Tensor) -> Tensor:
    return rms_norm(x.float(), x.shape[-1:], eps=1e-6)


def _rms(x: Tensor) -> float:
    return float(x.float().square().mean().sqrt())
