"""Loading a target: its model, its tokenizer, and what it says about sampling and stopping."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer

from distill import hardware
from distill.console import console
from distill.errors import DistillError
from distill.sampling import Sampler
from distill.settings import SamplingSettings, TargetSettings
from distill.target.chat import Chat
from distill.target.linear import pack_linears
from distill.target.model import LanguageModel


class Target(LanguageModel):
    def __init__(self, model: Any, tokenizer: Any, settings: TargetSettings | str) -> None:
        self.settings = settings = TargetSettings(model=settings) if isinstance(settings, str) else settings
        self.tokenizer, self.name, self.revision = tokenizer, settings.model, settings.revision
        self.chat = Chat.of(tokenizer, settings)
        self.size = sum(parameter.numel() for parameter in model.parameters())
        self.fingerprint = _fingerprint(model)
        pack_linears(model.requires_grad_(False), keep=model.get_output_embeddings())
        super().__init__(model)
        stops = model.generation_config.eos_token_id
        self.stop_tokens = {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None}

    def unload(self) -> None:
        """Frees the layers, keeping the embedding and the head. They are loaded again when a pass needs them."""

    def remembered(self) -> dict[str, Any]:
        """The settings that a drafter carries, to load this target again."""
        return self.settings.model_dump(exclude={"dtype"}, exclude_defaults=True) | {"revision": self.revision}

    def traits(self) -> dict[str, Any]:
        """What an export needs to know about the target without loading it."""
        token = torch.tensor([len(self.embedding) // 2], device=self.device)
        scales = not torch.equal(self.model.get_input_embeddings()(token), self.embedding[token])
        return {"weights": self.fingerprint, "model_type": self.config.model_type, "scales_embedding": scales}

    def text(self, tokens: list[int]) -> str:
        """A reply's words, without the token that ended it."""
        said = tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens
        return self.tokenizer.decode(said, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def sampler(self, settings: SamplingSettings) -> Sampler:
        """The given settings, over what the generation config states."""
        config = self.model.generation_config
        stated = {field.name: getattr(config, field.name, None) for field in fields(Sampler)}
        if not config.do_sample:
            stated["temperature"] = 0.0
        stated |= settings.model_dump(exclude_none=True)
        return Sampler(**{key: value for key, value in stated.items() if value is not None})


def load_target(settings: TargetSettings) -> Target:
    device = hardware.device()
    model = load_model(settings.model, hardware.compute_dtype(settings.dtype, device), settings.revision)
    folder = Path(settings.model).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else settings.model
    return Target(
        model.to(device), load_tokenizer(name, settings.revision), settings.model_copy(update={"model": name})
    )


def load_model(name: str, dtype: torch.dtype, revision: str | None = None) -> Any:
    with loading(name) as source:
        model, report = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, revision=revision, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise DistillError(f"'{name}' is not a whole causal language model: it lacks {', '.join(missing[:3])}.")
    return model


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    with loading(name) as source:
        return AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)


@contextmanager
def loading(name: str) -> Iterator[str]:
    """Yields `name` as transformers wants it, and turns a failure to load it into a short message."""
    if not console.is_terminal:
        transformers.logging.disable_progress_bar()
    path = Path(name).expanduser()
    if not path.is_dir() and (path.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise DistillError(f"There is no model folder '{name}'.")
    try:
        yield str(path) if path.is_dir() else name
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise DistillError(f"Cannot load '{name}' from a folder or the hub: {cause}") from None


def _fingerprint(model: Any) -> str:
    """Tells checkpoints apart by a sample of every tensor, wherever they lie and in either dtype."""
    hashed = hashlib.sha256()
    for parameter in model.parameters():
        sample = parameter.detach().flatten()[:: max(1, parameter.numel() // 1021)]
        hashed.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return hashed.hexdigest()[:16]
