"""The engines."""

from typing import Annotated, Literal

from distill.settings.base import OneOrMore, Settings

Engine = Literal["vllm", "sglang", "llama.cpp", "transformers"]
Precision = Literal["f16", "q8_0"]


class ExportSettings(Settings):
    to: Annotated[list[Engine], OneOrMore] = ["vllm", "sglang"]
    """Engines to export for, each into a folder of its name under `export`."""
    gguf: Precision = "f16"
    """Precision of the files for llama.cpp."""
    target_gguf: str | None = None
    """A GGUF of the target that you have already. Default: one is written beside the drafter's."""
