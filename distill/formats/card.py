"""The model card that travels with a drafter."""

from pathlib import Path
from typing import Any

import yaml

TAGS = {"llama.cpp": "gguf"}


def model_card(notes: dict[str, Any], serving: str | None = None) -> str:
    target, engine = notes["target"]["model"], notes.get("engine")
    local = Path(target).is_absolute()
    tags = ["speculative-decoding", notes["family"], *([TAGS.get(engine, engine)] if engine else [])]
    header = {"tags": tags} | ({} if local else {"base_model": target})
    sampler = ", ".join(f"{key} {value}" for key, value in notes["sampling"].items())
    origin = f"distilled with draft-distill from the target's own replies ({sampler})"
    if source := notes.get("converted_from"):
        source = _shown(target) if source == "mtp" else source
        origin = f"converted with draft-distill from `{source}`, whose licence applies,"
    changes = {"adapter": "the adapter `{}`", "quantize": "weights rounded to {}"}
    how = " and ".join(
        text.format(_shown(notes["target"][key])) for key, text in changes.items() if key in notes["target"]
    )
    use = serving or "distill eval --drafter .\ndistill export . --to vllm --out ../for-vllm"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"# A drafter for `{_shown(target)}`{' with ' * bool(how)}{how}\n\n"
        f"Family `{notes['family']}`, {origin} for drafts of {notes['decoding']['draft_tokens']} tokens. "
        "It changes how fast the target runs, not what it says.\n\n"
        + (f"To serve it with {engine}, in this folder:\n\n" if engine else "")
        + "".join(f"    {line}\n" for line in use.splitlines())
    )


def _shown(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name
