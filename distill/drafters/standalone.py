"""A small language model with the target's tokenizer: another model, or the target with most layers pruned."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from distill.drafters.base import Drafter, Rows, Sample, ahead
from distill.drafters.session import Level, Session, StepSession
from distill.errors import DistillError
from distill.settings import DrafterSettings
from distill.target.cache import ATTENTION_KINDS, SlotCache
from distill.target.linear import fuse_norms
from distill.target.loading import Target
from distill.target.model import LanguageModel
from distill.target.pretrained import load_model
from distill.target.quantization import is_plain


class Standalone(Drafter):
    family = "standalone"
    depth_decay = 1.0  # a row does not depend on its depth
    reducible = False
    writes = True
    pretrained = True

    def __init__(self, model: Any, target: LanguageModel) -> None:
        super().__init__()
        if getattr(model.config, "quantization_config", None):
            model = prune(model, range(model.config.get_text_config(decoder=True).num_hidden_layers))
        if model.get_input_embeddings().num_embeddings != len(target.head):
            # Engines want equal widths. Padding rows get the mean of the others, and so next to no probability.
            real = min(model.get_input_embeddings().num_embeddings, len(target.head))
            model.resize_token_embeddings(len(target.head), mean_resizing=False)
            for table in (model.get_input_embeddings(), model.get_output_embeddings()):
                table.weight.data[real:] = table.weight.data[:real].mean(0)
        self.model = model.to(target.device).requires_grad_(True)
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
        self.lm = LanguageModel(model)
        self.head = self.lm.head
        if self.lm.tier != "batched":
            raise DistillError(f"A standalone drafter must have attention layers only; {type(model).__name__} has not.")

    @classmethod
    def choose_taps(cls, target: Any, settings: DrafterSettings) -> tuple[int, ...]:
        if settings.taps:
            raise DistillError("A standalone drafter reads no target states: remove `drafter.taps`.")
        if (settings.layers or 1) >= target.config.num_hidden_layers:
            raise DistillError(f"`drafter.layers` must be below the target's {target.config.num_hidden_layers} layers.")
        if getattr(target.ends.config, "quantization_config", None) or set(target.windows) - ATTENTION_KINDS:
            cls._pruned(target, settings)  # whether it can be done shows before anything is generated
        return ()

    @classmethod
    def create(cls, target: Target, settings: DrafterSettings, depth: int, sample: Callable[[], Sample]) -> Self:
        return cls._pruned(target, settings)

    @classmethod
    def _pruned(cls, target: Target, settings: DrafterSettings) -> Self:
        total = target.config.num_hidden_layers
        count = settings.layers or max(1, total // 4)
        # The middle layers of a transformer are the ones that it misses least.
        keep = [*range((count + 1) // 2), *range(total - count // 2, total)]
        return cls(prune(load_model(target.settings.model_copy(update={"quantize": None}), target.dtype), keep), target)

    def choose_anchors(self, candidates: Tensor, depth: int, generator: torch.Generator) -> Tensor:
        return candidates[::depth]  # every token is then one row

    def rows(self, tokens: Tensor, taps: Tensor, anchors: Tensor, depth: int) -> Rows:
        return Rows(ahead(self.lm.states(tokens).final, anchors, range(depth)))

    def writer(self) -> LanguageModel:
        return self.lm

    def freeze(self, dtype: torch.dtype, keep: nn.Module | None = None) -> Self:
        super().freeze(dtype, keep=self.model.get_output_embeddings())
        fuse_norms(self.model)
        self.lm = LanguageModel(self.model)
        self.head = self.lm.head
        return self

    def session(self, rows: int, slots: int) -> Session:
        return StandaloneSession(self.lm, rows, slots)


def prune(model: Any, keep: Sequence[int]) -> Any:
    """A float32 model of the same architecture with only the layers `keep`, and no longer quantised."""
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    text = config.get_text_config(decoder=True)
    total = text.num_hidden_layers
    for key, value in vars(text).copy().items():
        if isinstance(value, list) and len(value) == total and "layer" in key:
            setattr(text, key, [value[index] for index in keep])
    text.num_hidden_layers = len(keep)
    for stack in [m for m in model.get_decoder().children() if isinstance(m, nn.ModuleList) and len(m) == total]:
        kept = [stack[index] for index in keep]
        del stack[:]
        stack.extend(kept)
    pruned = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    plain = {name: x for name, x in model.state_dict().items() if is_plain(x)}
    if any(name not in plain or plain[name].shape != x.shape for name, x in pruned.state_dict().items()):
        raise DistillError("No drafter can be made of this model's layers. Name a small, plain one in `drafter.init`.")
    pruned.load_state_dict(plain, strict=False)  # what is left over are a quantiser's scales
    pruned.generation_config = model.generation_config
    return pruned


class StandaloneSession(StepSession):
    """The cache holds each row's tokens before the anchor; the anchor and the draft stay uncommitted."""

    def __init__(self, lm: LanguageModel, rows: int, slots: int) -> None:
        super().__init__(None, len(lm.head))
        self.lm, self.cache = lm, SlotCache(rows, slots, lm.device)
        self.latest = lm.head.weight.new_zeros(rows, lm.head.weight.shape[1])  # final state of the anchor

    def observe(self, rows: slice, tokens: Tensor, taps: Tensor, counts: Tensor) -> None:
        final = self.lm.extend(self.cache, rows, tokens).final
        self.latest[rows] = final[self.cache.row_index[:, 0], counts]
        self.cache.commit(rows, counts)

    def first(self, rows: slice, depth: int) -> Tensor:
        return self.lm.head(self.latest[rows, None])

    def next(self, rows: slice, level: Level) -> Tensor:
        return self.lm.head(self.lm.extend(self.cache, rows, level.tokens, (), level.offset + 1, level.lineage).final)

    def move(self, source: int, to: int) -> None:
        self.cache.move(source, to)
        self.latest[to] = self.latest[source]
