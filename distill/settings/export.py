"""The engines."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from distill.settings.base import Settings

Engine = Literal["vllm", "sglang", "transformers"]


class ExportSettings(Settings):
    to: Annotated[list[Engine], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = ["vllm", "sglang"]
    """Engines to export for, each into a folder of its name under `export`."""
