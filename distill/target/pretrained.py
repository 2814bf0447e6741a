"""Configs, tokenizers and weights through transformers, with short messages where it fails."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.utils import cached_file

from distill import hardware
from distill.console import console
from distill.errors import DistillError, needs
from distill.files import read_json
from distill.settings import TargetSettings
from distill.target.quantization import check_quantized, expand_weights, is_plain, quantization_config, require_loader

FITS = 0.7  # the share of one GPU that a target may take before it is spread over the process's others
ELIDED = ".../"  # no hub name begins so, so that nobody's model is loaded in a folder's place


def resolved(settings: TargetSettings) -> TargetSettings:
    """With absolute folders, and with an adapter that was named as the model put on its base."""
    name, revision, adapter = settings.model, settings.revision, settings.adapter
    if not adapter and not find_file(name, "config.json", revision):  # noqa: SIM102
        if path := find_file(name, "adapter_config.json", revision):
            stated, adapter = read_json(path), str(path.parent) if revision else name
            name, revision = stated.get("base_model_name_or_path") or "", stated.get("revision")
            if not name:
                raise DistillError(f"{path} names no base model. Give `target.model` and `target.adapter`.")
    return settings.model_copy(
        update={"model": _absolute(name), "revision": revision, "adapter": _absolute(adapter) if adapter else None}
    )


def find_file(name: str, file: str, revision: str | None = None) -> Path | None:
    with loading(name) as source:
        if Path(source).is_dir():
            return Path(source, file) if Path(source, file).is_file() else None
        path = cached_file(source, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def load_config(settings: TargetSettings) -> Any:
    settings = resolved(settings)
    with loading(settings.model) as source:
        return AutoConfig.from_pretrained(
            source, revision=settings.revision, trust_remote_code=settings.trust_remote_code
        )


def load_tokenizer(of: TargetSettings | str) -> Any:
    """An adapter's own, if it has one: fine-tuning may have changed the chat template."""
    settings = resolved(TargetSettings(model=of) if isinstance(of, str) else of)
    name, revision = settings.model, settings.revision
    if settings.adapter and find_file(settings.adapter, "tokenizer_config.json"):
        name, revision = settings.adapter, None
    with loading(name) as source:
        return AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=settings.trust_remote_code)


def skeleton(config: Any, trust_remote_code: bool = False) -> Any:
    """The model's shapes, without weights."""
    with torch.device("meta"):
        return _auto(config).from_config(config, trust_remote_code=trust_remote_code)


def load_model(of: TargetSettings | str, dtype: torch.dtype, device: torch.device | None = None) -> Any:
    """Quantised and adapted as the settings say. Without a device it stays on the CPU."""
    settings = resolved(TargetSettings(model=of) if isinstance(of, str) else of)
    config = load_config(settings)
    options = _placement(settings, config, dtype, device) if device else {}
    require_loader(config, settings)
    if settings.adapter:
        with needs("lora", "A target with an adapter"):
            import peft  # noqa: F401
    if settings.quantize:
        options["quantization_config"] = quantization_config(settings.quantize, dtype)
    with loading(settings.model) as source:
        model, report = _auto(config).from_pretrained(
            source,
            dtype=dtype,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise DistillError(
            f"'{settings.model}' is not a whole causal language model: it lacks {', '.join(missing[:3])}."
        )
    if settings.quantize:
        check_quantized(model)
    expand_weights(model, settings, dtype)
    _let_go_of_the_files(model)
    return _adapted(model, settings.adapter) if settings.adapter else model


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
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise DistillError(
                f"'{name}' comes with code of its own. If it is the target and you trust it, allow that with "
                "`target.trust_remote_code=true` or --trust-remote-code."
            ) from None
        cause = str(error).strip().splitlines()[0]
        raise DistillError(f"Cannot load '{name}' from a folder or the hub: {cause}") from None


def public_name(name: str) -> str:
    """A hub name, or a folder's name without its place."""
    folder = Path(name).expanduser()
    return ELIDED + folder.resolve().name if folder.is_absolute() or folder.is_dir() else name


def _absolute(name: str) -> str:
    return str(folder.resolve()) if (folder := Path(name).expanduser()).is_dir() else name


def _auto(config: Any) -> Any:
    """A vision-language checkpoint without a class for text alone is loaded whole, and given only text."""
    kind = type(config)
    whole = kind not in AutoModelForCausalLM._model_mapping and kind in AutoModelForImageTextToText._model_mapping
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def _placement(settings: TargetSettings, config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Of the GPUs, a process owns its own and those that no other process has."""
    if isinstance(settings.device_map, dict):
        return {"device_map": {key: int(to) if to.isdigit() else to for key, to in settings.device_map.items()}}
    if device.type == "cpu":
        return {}
    own = range(device.index, torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    quantized = settings.quantize or getattr(config, "quantization_config", None)
    size = skeleton(config, settings.trust_remote_code).num_parameters() * (1 if quantized else dtype.itemsize)
    if len(own) == 1 or (settings.device_map is None and size < FITS * hardware.memory(device)):
        return {"device_map": {"": device.index}}
    return {"device_map": "balanced", "max_memory": dict.fromkeys(own, int(0.9 * hardware.memory(device)))}


def _let_go_of_the_files(model: Any) -> None:
    """On a CPU, weights are views of their file, all of which stays resident while one of them lives.

    The layers' matrices are soon replaced by packed ones. This copies the rest.
    """
    ends = *model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()
    for weight in {*ends, *(x for x in model.parameters() if x.ndim == 1)}:
        if weight.is_cpu and is_plain(weight):
            weight.data = weight.data.clone()


def _adapted(model: Any, adapter: str) -> Any:
    """Merged, unless the weights are quantised: rounding them again would lose most of the adapter."""
    from peft import PeftModel

    if not find_file(adapter, "adapter_config.json"):
        raise DistillError(f"'{adapter}' holds no adapter_config.json.")
    plain = all(map(is_plain, model.parameters())) and not any(
        "forward" in vars(m) for m in model.modules() if type(m) is torch.nn.Linear
    )
    try:
        with loading(adapter) as source, warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            wrapped = PeftModel.from_pretrained(model, source, autocast_adapter_dtype=False)
    except (RuntimeError, UserWarning) as error:
        raise DistillError(
            f"The adapter '{adapter}' does not fit this model: {' '.join(str(error).split())[:200]}"
        ) from None
    if wrapped.active_peft_config.is_prompt_learning:
        raise DistillError(f"'{adapter}' is a learned prompt. Only adapters of the weights, such as LoRA, work.")
    return wrapped.merge_and_unload() if plain else wrapped.get_base_model()
