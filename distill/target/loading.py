"""The target: a language model with its tokenizer, and what it says about sampling and stopping."""

import copy
import gc
import re
from dataclasses import fields
from typing import Any

import torch

from distill import hardware
from distill.errors import DistillError
from distill.sampling import Sampler
from distill.settings import SamplingSettings, TargetSettings
from distill.target.chat import Chat
from distill.target.ends import Ends
from distill.target.linear import compile_pointwise, fuse_norms, pack_linears
from distill.target.model import LanguageModel
from distill.target.pretrained import load_model, load_tokenizer, resolved, skeleton
from distill.target.quantization import precision
from distill.target.tensors import stored_mark

BEHAVIOUR = (
    r"rope_parameters|^sliding_window$|^layer_types$|softcap|logits?_scal|multiplier|norm_eps|per_tok|^hidden_act"
)


class Target(LanguageModel):
    base: str | None = None  # the mark of the checkpoint under an adapter, by which it is known when it has moved

    def __init__(self, model: Any, tokenizer: Any, settings: TargetSettings | str) -> None:
        """`model` is a transformers model, or only its `Ends`: then the layers are loaded when a pass needs them."""
        self.settings = settings = TargetSettings(model=settings) if isinstance(settings, str) else settings
        self.tokenizer, self.name, self.revision = tokenizer, settings.model, settings.revision
        self.chat = Chat.of(tokenizer, settings)
        self.ends = ends = model if isinstance(model, Ends) else Ends.of(model.eval())
        self.size, self.fingerprint = ends.size, ends.fingerprint
        self.describe(ends.config, ends.embedding, ends.head)
        self.precision = precision(ends.config, settings, self.dtype)
        stops = ends.generation_config.eos_token_id
        self.stop_tokens = {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None}
        if model is not ends:
            self.attach(model)

    def attach(self, model: Any) -> None:
        pack_linears(model.requires_grad_(False), keep=model.get_output_embeddings())
        fuse_norms(model)
        super().attach(model)
        if self.device.type == "cuda":
            compile_pointwise(model)

    @property
    def loaded(self) -> bool:
        """Whether the layers are in memory."""
        return self._model is not None

    @property
    def model(self) -> Any:
        if not self.loaded:
            self._load_layers()
        return self._model

    @torch.inference_mode(False)  # the pass that needs them may be in it
    def _load_layers(self) -> None:
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            model = load_model(self.settings, self.dtype, self.device)
        if Ends.of(model).fingerprint != self.fingerprint:
            raise DistillError(f"The weights of {self.name} changed while they were in use.")
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        for weight, kept in zip((layer.weight for layer in ends), (self.embedding, self.head.weight), strict=True):
            if (weight.shape, weight.dtype, weight.device) == (kept.shape, kept.dtype, kept.device):
                weight.data = kept  # drafters hold these already
        self.attach(model)

    def unload(self) -> None:
        """Frees the layers, keeping the embedding and the head. They are loaded again when a pass needs them."""
        self._model = None
        gc.collect()
        torch.cuda.empty_cache()

    def skeleton(self) -> Any:
        """The whole model's shapes, unquantised and without weights."""
        return skeleton(copy.deepcopy(self.ends.config), self.settings.trust_remote_code)

    def remembered(self) -> dict[str, Any]:
        """The settings that a drafter carries, to load this target again. Trust is given anew each time."""
        local = {"dtype", "device_map", "trust_remote_code"}
        return self.settings.model_dump(exclude=local, exclude_defaults=True) | {"revision": self.revision}

    @property
    def behaviour(self) -> dict[str, Any]:
        """The config's values that change what the same weights compute."""
        stated = self.config.to_dict().items()
        return {key: value for key, value in stated if value and re.search(BEHAVIOUR, key)}

    def traits(self) -> dict[str, Any]:
        """What an export needs to know about the target without loading it."""
        scales, base = self.ends.scales_embedding, {"base": self.base} if self.base else {}
        return {"weights": self.fingerprint, "model_type": self.config.model_type, "scales_embedding": scales} | base

    def text(self, tokens: list[int]) -> str:
        """A reply's words, without the token that ended it."""
        said = tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens
        return self.tokenizer.decode(said, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def sampler(self, settings: SamplingSettings) -> Sampler:
        """The given settings, over what the generation config states."""
        config = self.ends.generation_config
        stated = {field.name: getattr(config, field.name, None) for field in fields(Sampler)}
        if not config.do_sample:
            stated["temperature"] = 0.0
        stated |= settings.model_dump(exclude_none=True)
        return Sampler(**{key: value for key, value in stated.items() if value is not None})


def load_target(settings: TargetSettings, layers: bool = True) -> Target:
    """Without `layers`, they are read only when a pass needs them, or if this machine has never seen these files."""
    settings, device = resolved(settings), hardware.device()
    dtype = hardware.compute_dtype(settings.dtype, device)
    ends = None if layers else Ends.recall(settings, dtype)
    target = Target(ends or load_model(settings, dtype, device), load_tokenizer(settings), settings)
    target.ends.note(settings)
    if settings.adapter:
        target.base = stored_mark(settings.model, settings.revision)
    return target
