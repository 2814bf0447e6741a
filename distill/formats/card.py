"""The model card that travels with a drafter, and the notes that may be published with it."""

from textwrap import indent

import yaml

from distill.formats.layout import Config
from distill.target.pretrained import ELIDED, public_name

TAGS = {"llama.cpp": "gguf"}
CHANGES = {"adapter": "the adapter `{}`", "quantize": "weights rounded to {}"}
UNEXPORTED = """This is a run's own copy, in float32. To measure it, and to export it for an engine:

    distill eval --drafter .
    distill export . --to vllm --out ../for-vllm
"""


def public(target: Config) -> Config:
    """A target's settings without its system prompt, and without the places of its folders."""
    names = {key: public_name(target[key]) for key in ("model", "adapter") if key in target}
    return {key: value for key, value in target.items() if key != "system"} | names


def model_card(notes: Config, serving: str | None = None) -> str:
    target, engine = public(notes["target"]), notes.get("engine")
    tags = ["speculative-decoding", notes["family"], *([TAGS.get(engine, engine)] if engine else [])]
    header = {"tags": tags} | ({} if target["model"].startswith(ELIDED) else {"base_model": target["model"]})
    sampler = ", ".join(f"{key} {value}" for key, value in notes["sampling"].items())
    origin = f"distilled with draft-distill from the target's own replies ({sampler})"
    if source := notes.get("converted_from"):
        origin = f"converted with draft-distill from `{source}`, whose licence applies,"
    how = " and ".join(text.format(target[key]) for key, text in CHANGES.items() if key in target)
    use = f"To serve it with {engine}, in this folder:\n\n{indent(serving, '    ')}\n" if serving else UNEXPORTED
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"# A drafter for `{target['model']}`{' with ' * bool(how)}{how}\n\n"
        f"Family `{notes['family']}`, {origin} for drafts of {notes['decoding']['draft_tokens']} tokens. "
        f"It changes how fast the target runs, not what it says.\n\n{use}"
    )
