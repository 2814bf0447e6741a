"""The engines."""

from typing import Annotated, Literal

from distill.settings.base import OneOrMore, Settings

Engine = Literal["vllm", "sglang", "llama.cpp", "transformers"]
Precision = Literal["f16", "q8_0"]


class ExportSettings(Settings):
    to: Annotated[list[Engine], OneOrMore] | None = None
    """Engines to export for, each into `export/ENGINE`. Default: those of vLLM and SGLang that can run the drafter."""
    gguf: Precision = "f16"
    """Precision of the files for llama.cpp."""
    target_gguf: str | None = None
    """A GGUF of the target that you have already. Default: one is written beside the drafter's."""

    @property
    def engines(self) -> list[Engine]:
        return ["vllm", "sglang"] if self.to is None else self.to
