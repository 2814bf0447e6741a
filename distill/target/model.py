"""Any transformers causal language model, seen as hidden states and a head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.cache_utils import get_layer_types_and_kwargs

from distill.errors import DistillError
from distill.target.attention import fold_heads
from distill.target.cache import ATTENTION_KINDS, ScatteredCache, SlotCache, StockCache
from distill.target.head import Head, find_head

Tier = Literal["batched", "single", "forward"]
NO_LIMIT = 1 << 20  # positions of a model whose config states none
WORTH_A_PASS = 64  # tokens saved


@dataclass
class States:
    taps: Tensor  # [..., T, H] inputs of the tapped layers
    final: Tensor  # [..., H] input of the head

    def __getitem__(self, index: Any) -> "States":
        return States(self.taps[index], self.final[index])


class LanguageModel:
    def __init__(self, model: Any) -> None:
        self.describe(model.config, model.get_input_embeddings().weight.detach(), find_head(model.eval()))
        self.attach(model)

    def describe(self, config: Any, embedding: Tensor, head: Head) -> None:
        """What can be known without the layers."""
        self.config, self.embedding, self.head = config.get_text_config(decoder=True), embedding, head
        self.device, self.dtype = embedding.device, embedding.dtype
        self.served_positions: int = getattr(self.config, "max_position_embeddings", None) or NO_LIMIT
        self.position_limit, rope = self.served_positions, getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # one token further, and transformers turns all others differently
            self.position_limit = rope["original_max_position_embeddings"]
        kinds, options = get_layer_types_and_kwargs(self.config)
        self.windows = {k: o.get("sliding_window", 0) for k, o in zip(kinds, options, strict=True) if k != "dummy"}
        self._probe = torch.arange(3, 27, device=self.device).view(2, 12) * 7 % len(head)
        self._probe_cache = SlotCache(2, 16, self.device)
        self._model: Any = None

    @torch.no_grad()
    def attach(self, model: Any) -> None:
        """Takes the layers, and checks our view of them against the model's own forward pass."""
        self._model = model
        self._probe_logits = model(self._probe, use_cache=False).logits.to(self.device)
        fold_heads(model.config.get_text_config(decoder=True))
        if not self._agrees(self.states(self._probe).final, self._probe_logits, exact=True):
            raise DistillError(f"The logits of {type(model).__name__} cannot be rebuilt from its final state.")

    @property
    def model(self) -> Any:
        return self._model

    def states(self, tokens: Tensor, taps: Sequence[int] = (), **inputs: Any) -> States:
        """One pass over [B, N] tokens that stops short of the head. Pad on the right: no token sees what follows it."""
        finals: list[Tensor] = []

        def intercept(_layer: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            finals.append(arguments[0].to(self.device))
            return arguments[0][:, :0]

        # The tap after the last layer is the final state.
        inner = [j for j in taps if j < self.config.num_hidden_layers]
        with self.model.get_output_embeddings().register_forward_pre_hook(intercept):
            output = self.model(tokens, output_hidden_states=inner or False, use_cache="cache" in inputs, **inputs)
        if not finals:
            raise DistillError(f"{type(self.model).__name__} does not compute its logits through its output layer.")
        tapped = [output.hidden_states[j].flatten(2).to(self.device) if j in inner else finals[0] for j in taps]
        return States(torch.stack(tapped, 2) if taps else finals[0][:, :, None][:, :, :0], finals[0])

    def extend(
        self,
        cache: SlotCache | StockCache,
        rows: slice,
        tokens: Tensor,
        taps: Sequence[int] = (),
        offset: int = 0,
        lineage: Tensor | None = None,
    ) -> States:
        """A pass over [B, N] tokens that follow what `rows` of the cache hold, and `offset` uncommitted tokens."""
        if isinstance(cache, StockCache):
            return self.states(tokens, taps, cache=cache.open(rows, tokens.shape[1]))
        # A draft may overhang the last position; those tokens are never emitted.
        positions = cache.open(rows, tokens.shape[1], offset, lineage).clamp(max=self.position_limit - 1)
        mask: Any = None
        if cache.past:
            blocked = self.embedding.new_full((), torch.finfo(self.dtype).min)
            mask = {kind: torch.where(cache.mask(kind, size), 0, blocked) for kind, size in self.windows.items()}
            if len(mask) == 1:  # only models that mix kinds of layer take a mask for each
                (mask,) = mask.values()
        return self.states(tokens, taps, cache=cache, attention_mask=mask, position_ids=positions)

    def prefill(self, cache: SlotCache | StockCache, rows: slice, tokens: Tensor, taps: Sequence[int]) -> States:
        """A pass over [B, N] tokens into empty rows. What all start with, such as a system prompt, is computed once."""
        shared = int((tokens == tokens[:1]).all(0)[:-1].cumprod(0).sum())
        if not isinstance(cache, SlotCache) or shared * (len(tokens) - 1) < WORTH_A_PASS:
            return self.extend(cache, rows, tokens, taps)
        start = self.extend(cache, slice(rows.start, rows.start + 1), tokens[:1, :shared], taps)[[0] * len(tokens)]
        cache.share(rows, shared)
        rest = self.extend(cache, rows, tokens[:, shared:], taps, offset=shared)
        return States(torch.cat([start.taps, rest.taps], 1), torch.cat([start.final, rest.final], 1))

    @property
    def attention(self) -> tuple[int, int, int]:
        return attention_shape(self.config)

    def autocast(self) -> torch.autocast:
        """Makes float32 weights compute in this model's dtype."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def new_cache(self, rows: int, slots: int, lookahead: int) -> SlotCache | StockCache:
        """A cache for `slots` tokens a row, of which the last `lookahead` may be taken back."""
        if self.tier == "batched":
            return SlotCache(rows, slots, self.device, like=self._probe_cache)
        return StockCache(self.config, lookahead)

    @cached_property
    def tier(self) -> Tier:
        """How this model can decode: in ragged batches, one row at a time, or only forwards, without drafts."""
        self.model.eval()  # a failure to load the layers must not pass for one to rewind
        caches = self._probe_cache, ScatteredCache(2, 16 + ScatteredCache.GAP, self.device)
        if set(self.windows) <= ATTENTION_KINDS and all(self._rewinds(cache, [3, 1]) for cache in caches):
            return "batched"
        return "single" if self._rewinds(StockCache(self.config, 4), [2]) else "forward"

    @torch.no_grad()
    def _rewinds(self, cache: SlotCache | StockCache, kept: list[int]) -> bool:
        """Prefills 5 tokens, drafts 4 of which row `b` keeps `kept[b]`, goes on, and compares with an uncached pass."""
        rows, counts = slice(0, len(kept)), torch.tensor(kept, device=self.device)
        probe, steps = self._probe[rows], torch.arange(4, device=self.device)
        after = 5 + counts[:, None] + steps
        try:
            self.extend(cache, rows, probe[:, :5])
            cache.commit(rows, torch.full_like(counts, 5))
            self.extend(cache, rows, torch.where(steps < counts[:, None], probe[:, 5:9], 0))
            cache.commit(rows, counts)
            final = self.extend(cache, rows, probe.gather(1, after)).final
        except Exception:  # a model may refuse a cache in any way it likes
            return False
        return self._agrees(final, self._probe_logits[rows].take_along_dim(after[..., None], 1), exact=False)

    def _agrees(self, final: Tensor, logits: Tensor, exact: bool) -> bool:
        """Passes of another shape round differently in every layer, so they get more room than the head alone."""
        tolerance = (1e-5 if exact else 1e-3) if self.dtype == torch.float32 else (0.01 if exact else 0.1)
        if getattr(self.model, "hf_quantizer", None):  # rounded activations magnify every difference
            tolerance = 0.02 if exact else 0.25
        return bool((self.head(final).float() - logits.float()).norm() <= tolerance * logits.float().norm())


def attention_shape(config: Any) -> tuple[int, int, int]:
    """Query heads, key-value heads, and their width, by a text config."""
    layer = config.per_layer_config[0]
    heads = getattr(layer, "num_attention_heads", None) or 1
    kv_heads, d = (getattr(layer, key, None) for key in ("num_key_value_heads", "head_dim"))
    return heads, kv_heads or heads, d or config.hidden_size // heads
