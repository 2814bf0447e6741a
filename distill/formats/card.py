"""The model card that travels with a drafter."""

from pathlib import Path
from typing import Any

import yaml


def model_card(notes: dict[str, Any], serving: str | None = None) -> str:
    target = notes["target"]["model"]
    local = Path(target).is_absolute()
    header = {"tags": ["speculative-decoding", notes["family"]]} | ({} if local else {"base_model": target})
    sampler = ", ".join(f"{key} {value}" for key, value in notes["sampling"].items())
    use = serving or "distill eval --drafter .\ndistill export . --to vllm --out ../for-vllm"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"# A drafter for `{Path(target).name if local else target}`\n\n"
        f"Family `{notes['family']}`, distilled with draft-distill from the target's own replies ({sampler}) "
        f"for drafts of {notes['decoding']['draft_tokens']} tokens. It changes how fast the target runs, "
        "not what it says.\n\n" + "".join(f"    {line}\n" for line in use.splitlines())
    )
