"""The multi-token prediction layer that ships inside a target's checkpoint, on transformers' own classes.

Rows are shifted as in EAGLE-3: the row at position `t` pairs the target's final state with token `t + 1`. Past the
first token of a draft the layer runs on its own output, as in vLLM and SGLang.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface
from transformers.core_model_loading import (
    WeightRenaming,
    apply_renamings,
    convert_and_load_state_dict_in_model,
    revert_weight_conversion,
)
from transformers.modeling_layers import MtpLayer, MtpModel
from transformers.modeling_utils import LoadStateDictConfig

from distill.drafters.attention import KeysValues, attend, attend_from_anchors
from distill.drafters.base import Drafter, Rows, Sample, ahead
from distill.drafters.session import Level, Session, StepSession
from distill.errors import DistillError
from distill.settings import DrafterSettings
from distill.target.cache import SlotCache
from distill.target.loading import Target
from distill.target.tensors import dequantised, read_tensors, refuse

Look = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v [B, N, heads, d] → what the queries find
SHARED = r"embed_tokens\.|shared_head\.head\."  # copies of the target's tensors, which engines do not read either


def delegated(_module: nn.Module, q: Tensor, k: Tensor, v: Tensor, _mask: None, **options: Any) -> tuple[Tensor, None]:
    """Leaves the attending to the layer's caller. Fused kernels want values as wide as keys, which MLA's are not."""
    d, width = q.shape[-1], v.shape[-1]
    q, v = q * (options["scaling"] * d**0.5), pad(v, (0, d - width))
    return options["look"](*(x.transpose(1, 2).to(v.dtype) for x in (q, k, v)))[..., :width], None


AttentionInterface.register("delegated", delegated)


def tensor_pattern(target: Target) -> str:
    """Checkpoints keep the layer under `mtp`, or number it after the target's last."""
    return rf"^(model\.)?(language_model\.)?(mtp[._]|layers\.{target.config.num_hidden_layers}\.)"


class Mtp(Drafter):
    family = "mtp"
    reducible = False
    pretrained = True

    def __init__(self, target: Target, name: str, revision: str | None = None) -> None:
        """Reads the layer from the checkpoint `name`: the target's, or a drafter's folder."""
        super().__init__()
        self.taps, self.embedding, self.head = (target.config.num_hidden_layers,), target.embedding, target.head
        tensors = dequantised(read_tensors(name, tensor_pattern(target), revision), target.config)
        if not tensors:
            raise DistillError(f"'{name}' holds no MTP layer. Fine-tuning with transformers drops it from a model.")
        self.model, transforms = _empty_layer(target)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        kept = [key for key in tensors if not re.search(SHARED, key)]
        self.names = {apply_renamings(key.replace("language_model.", ""), renamings): key for key in kept}
        fusions = [transform for transform in transforms if not isinstance(transform, WeightRenaming)]
        report, _ = convert_and_load_state_dict_in_model(
            self.model,
            {new: tensors[old].to(torch.float32, copy=True) for new, old in self.names.items()},
            LoadStateDictConfig(weight_mapping=fusions, device_map={"": target.device}, dtype=torch.float32),
        )
        refuse(name, "its MTP layer has tensors that transformers does not use", report.unexpected_keys)
        refuse(name, "its MTP layer does not fit the target", (key for key, *_ in report.mismatched_keys))
        refuse(name, "its MTP layer lacks tensors", report.missing_keys)
        self.model.to(target.device).eval()
        self._take_over_attention()

    @classmethod
    def choose_taps(cls, target: Any, settings: DrafterSettings) -> tuple[int, ...]:
        if settings.taps or settings.layers:
            raise DistillError("An MTP layer comes with the target: remove `drafter.taps` and `drafter.layers`.")
        cls(target, target.name, target.revision)  # whatever is wrong with it shows before anything is generated
        return (target.config.num_hidden_layers,)

    @classmethod
    def create(cls, target: Target, settings: DrafterSettings, depth: int, sample: Callable[[], Sample]) -> Self:
        return cls(target, target.name, target.revision)

    def shipped_weights(self) -> dict[str, Tensor]:
        """Under the names, and split into the experts, of the checkpoint that it came from."""
        unfused = revert_weight_conversion(self.model, self.model.state_dict())
        return {self.names[key]: x for key, x in unfused.items()}

    def step(self, tokens: Tensor, g: Tensor, positions: Tensor, look: Look | None, cache: Any = None) -> Tensor:
        """[B, N] tokens with [B, N, H] states at [B, N] positions → [B, N, H], ready for the head."""
        dtype = self.model.layers[0].enorm.weight.dtype
        embedded, options = self.embedding[tokens].to(dtype), {"look": look} if look else {}
        return self.model.forward_layer(0, g.to(dtype), positions, cache, inputs_embeds=embedded, **options)

    def rows(self, tokens: Tensor, taps: Tensor, anchors: Tensor, depth: int) -> Rows:
        first, drafted = (
            anchors.roll(-1, 1),
            ahead(tokens, anchors, range(depth)),
        )  # the anchor at n starts at row n - 1
        context: KeysValues
        own: KeysValues

        def in_context(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            nonlocal context, own
            context, own = (k, v), (k[first][:, None][:, :0], v[first][:, None][:, :0])
            found = attend_from_anchors(q[first][:, None], context, own, anchors, causal=True)
            return found.new_zeros(q.shape).index_put((first,), found[:, 0])  # no other row's output is used

        def beyond(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            nonlocal own
            own = torch.cat([own[0], k], 1), torch.cat([own[1], v], 1)
            return attend_from_anchors(q, context, own, anchors, causal=True)

        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        hidden = [self.step(tokens.roll(-1, 1), taps[:, :, 0], positions, in_context)[first][:, None]]
        for d in range(1, depth):
            hidden.append(self.step(drafted[:, d, None], hidden[-1], positions[first][:, None] + d, beyond))
        return Rows(torch.cat(hidden, 1))

    def session(self, rows: int, slots: int) -> Session:
        return MtpSession(self, rows, slots)

    @torch.no_grad()
    def _take_over_attention(self) -> None:
        """Checks on a few tokens that the layer attends plainly: no sinks, softcap or indexer are passed on."""
        tokens = torch.arange(8, device=self.embedding.device)[None]
        g, anchors = self.embedding[tokens + 8].float(), tokens > 0
        expected = self.step(tokens.roll(-1, 1), g, tokens, None)[0, :-1]
        self.model.config._attn_implementation = "delegated"
        if (self.rows(tokens, g[:, :, None], anchors, 1).hidden[:, 0] - expected).norm() > 0.01 * expected.norm():
            raise DistillError("This target's MTP layer attends in a way that draft-distill cannot unroll.")


def _empty_layer(target: Target) -> tuple[Any, list[Any]]:
    """transformers' module without weights, and what it does to a checkpoint's tensors to load them."""
    skeleton = target.skeleton()
    text = skeleton.config.get_text_config(decoder=True)
    count = max(getattr(text, key, None) or 1 for key in ("num_mtp_layers", "mtp_num_hidden_layers"))
    text.num_mtp_layers, text._attn_implementation = 1, "eager"
    if not getattr(text, "mtp_layer_types", None):  # Qwen3.5 leaves it unsaid
        text.mtp_layer_types = ["full_attention"]
    try:
        with torch.device("meta"):
            model = MtpModel(skeleton, 1)
    except (ValueError, TypeError, AttributeError, StopIteration) as error:
        raise DistillError(f"transformers cannot build an MTP layer for '{target.name}': {error}") from None
    if count > 1 or type(model.layers[0]) is not MtpLayer or list(text.mtp_layer_types) != ["full_attention"]:
        raise DistillError("draft-distill runs MTP with one layer, of full attention and without hyper-connections.")
    del model.embed_tokens, model.shared_head
    if model.rotary_emb is not None:
        model.rotary_emb = type(model.rotary_emb)(text)
    return model, model.get_weight_conversions(skeleton)


class MtpSession(StepSession):
    def __init__(self, drafter: Mtp, rows: int, slots: int) -> None:
        super().__init__(None, len(drafter.head))
        self.drafter, self.cache = drafter, SlotCache(rows, slots, drafter.embedding.device)
        self.latest = drafter.head.weight.new_zeros(rows, 1, drafter.head.weight.shape[1])  # output of the anchor's row

    def observe(self, rows: slice, tokens: Tensor, taps: Tensor, counts: Tensor) -> None:
        positions = self.cache.open(rows, taps.shape[1])
        last = self.cache.row_index, counts[:, None] - 1

        def from_last(q: Tensor, k: Tensor, v: Tensor) -> Tensor:  # no other row's output is used
            visible = torch.arange(k.shape[1], device=k.device) <= positions[last][:, None, :, None]
            return _look(visible, q[last], k, v).expand_as(q)

        self.latest[rows] = self.drafter.step(tokens[:, 1:], taps[:, :, 0], positions, from_last, self.cache)[last]
        self.cache.commit(rows, counts)

    def first(self, rows: slice, depth: int) -> Tensor:
        self.g = self.latest[rows]
        return self.drafter.head(self.g)

    def next(self, rows: slice, level: Level) -> Tensor:
        positions = self.cache.open(rows, level.tokens.shape[1], level.offset, level.lineage)
        look = partial(_look, self.cache.mask())
        self.g = self.drafter.step(level.tokens, level.inherit(self.g), positions, look, self.cache)
        return self.drafter.head(self.g)

    def move(self, source: int, to: int) -> None:
        self.cache.move(source, to)
        self.latest[to] = self.latest[source]


def _look(visible: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q, k.transpose(1, 2), v.transpose(1, 2), visible)
