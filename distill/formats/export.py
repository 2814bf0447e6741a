"""A stored drafter as one engine wants it, and the command that serves it."""

import json
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from distill.errors import DistillError
from distill.files import atomic, read_json, write_json, write_text
from distill.formats.card import model_card
from distill.formats.checkpoint import Stored
from distill.formats.tapped import WEIGHTS

METHODS = {  # what each engine calls the families that it runs
    "vllm": {"eagle3": "eagle3", "dflash": "dflash", "dspark": "dspark", "standalone": "draft_model"},
    "sglang": {"eagle3": "EAGLE3", "dflash": "DFLASH", "dspark": "DSPARK", "standalone": "STANDALONE"},
    "transformers": {"standalone": "assistant_model"},
}
BLOCK_FAMILIES = ("dflash", "dspark")
FIRST_TAP_MUST_BE_2 = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")
TOKENIZER_FILES = ("token*", "*.jinja", "vocab*", "merges.txt", "*.model", "special_tokens*", "generation_config.json")


def check_engine(engine: str, family: str, reduced: bool) -> None:
    if family not in METHODS[engine]:
        others = " or ".join(name for name, methods in METHODS.items() if family in methods)
        raise DistillError(f"There is no {engine} export for {family} drafters. Export to {others}.")
    if engine == "sglang" and family in BLOCK_FAMILIES and reduced:
        raise DistillError(f"SGLang cannot run {family} on a reduced vocabulary. Train with `drafter.vocabulary=full`.")


def check_target(engine: str, family: str, taps: Sequence[int], traits: dict[str, Any]) -> None:
    """Refuses what an engine would load for this target, and then draft badly with."""
    if engine != "sglang":
        return
    if family in BLOCK_FAMILIES and traits["scales_embedding"]:
        raise DistillError(
            f"SGLang would give {family} this target's embeddings scaled. Use eagle3, or `export.to=vllm`."
        )
    if family == "eagle3" and traits["model_type"] in FIRST_TAP_MUST_BE_2 and taps[0] != 2:
        raise DistillError("On this target SGLang reads the taps right only if `drafter.taps` begins with 2.")


def export(name: str, engine: str, out: Path) -> str:
    """Writes the checkpoint, in bfloat16, and returns how to serve it."""
    stored = Stored(name)
    if not stored.notes:
        raise DistillError(f"'{name}' was not trained by draft-distill; engines can load it as it is.")
    config, source = stored.config, stored.folder()
    check_engine(engine, stored.family, stored.reduced)
    check_target(engine, stored.family, stored.notes["taps"], stored.notes["target_traits"])
    if out.exists() and not _replaceable(out):
        raise DistillError(f"{out} already holds something other than an export. Name a new or empty folder.")
    try:
        tensors = load_file(source / WEIGHTS)
    except SafetensorError as error:
        raise DistillError(f"Cannot read {source / WEIGHTS}: {error}") from None
    tensors = {key: x.to(torch.bfloat16) if x.is_floating_point() else x for key, x in tensors.items()}
    serving = _serving(engine, stored, out.resolve())
    # The config goes first: it marks the folder as an export, which a second attempt may replace.
    write_json(out / "config.json", config | {"dtype": "bfloat16", "distill": stored.notes | {"engine": engine}})
    with atomic(out / WEIGHTS) as scratch:
        save_file(tensors, scratch, {"format": "pt"})
    for path in {path for pattern in TOKENIZER_FILES for path in source.glob(pattern)}:
        with atomic(out / path.name) as scratch:
            shutil.copyfile(path, scratch)
    write_text(out / "README.md", model_card(stored.notes, _serving(engine, stored, Path())))
    return serving


def _replaceable(out: Path) -> bool:
    if (out / "config.json").is_file():
        return "engine" in read_json(out / "config.json").get("distill", {})
    return out.is_dir() and all(path.name.endswith(".partial") for path in out.iterdir())


def _serving(engine: str, stored: Stored, folder: Path) -> str:
    notes, method = stored.notes, METHODS[engine][stored.family]
    target, revision, depth = notes["target"]["model"], notes["target"]["revision"], notes["decoding"]["draft_tokens"]
    pinned = ["--revision", revision] if revision else []
    if engine == "transformers":
        return f"target.generate(**inputs, assistant_model=AutoModelForCausalLM.from_pretrained({str(folder)!r}))"
    if engine == "vllm":
        speculation = {"model": str(folder), "method": method, "num_speculative_tokens": depth}
        if notes["decoding"]["drafts"] == "sampled":
            speculation["draft_sample_method"] = "probabilistic"
            if notes["decoding"]["verification"] == "block":
                speculation["rejection_sample_method"] = "block"
        return shlex.join(["vllm", "serve", target, *pinned, "--speculative-config", json.dumps(speculation)])
    words = ["sglang", "serve", "--model-path", target, *pinned, "--speculative-draft-model-path", str(folder)]
    words += ["--dtype", "bfloat16"]  # SGLang does not cast between the target's dtype and the drafter's
    words += ["--speculative-algorithm", method, "--speculative-num-draft-tokens", str(depth + 1)]
    if stored.family not in BLOCK_FAMILIES:
        words += ["--speculative-num-steps", str(depth), "--speculative-eagle-topk", "1"]
    if stored.family == "dspark":
        words += ["--speculative-dspark-block-size", str(depth)]
    return shlex.join(words)
