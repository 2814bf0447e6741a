"""The target, and how it samples."""

from typing import Annotated, Any, Literal

from pydantic import Field

from distill.settings.base import Positive, Settings

Dtype = Literal["auto", "float32", "bfloat16"]


class TargetSettings(Settings):
    model: str = Field(min_length=1)
    """Hub name or folder of a transformers causal language model."""
    revision: str | None = None
    """Branch, tag or commit on the hub."""
    dtype: Dtype = "auto"
    """`auto` is bfloat16 where the hardware computes in it, float32 elsewhere."""
    quantize: Literal["int8", "fp8", "int4", "nf4"] | None = None
    """Round the layers' weights at load. A ready-made quantised checkpoint needs no key."""
    adapter: str | None = None
    """Folder or hub name of a LoRA adapter. It may also be given as `target.model`."""
    device_map: Literal["auto"] | dict[str, str] | None = None
    """`auto` spreads the target over this process's GPUs. Default: only if it does not fit on one."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the checkpoint."""
    system: str | None = None
    """A system prompt, for conversations that have none."""
    template_args: dict[str, Any] = {}
    """Arguments of the chat template, such as `{enable_thinking: false}`."""


class SamplingSettings(Settings):
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    """0 is greedy. This and the other sampling keys default to the target's generation config."""
    top_k: Annotated[int, Field(ge=0)] | None = None
    """Keep the k likeliest tokens; 0 keeps all."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Keep the fewest tokens that hold this much probability."""
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    """Drop tokens less likely than this share of the likeliest."""
    repetition_penalty: Positive | None = None
    """As in transformers; 1 is none."""
