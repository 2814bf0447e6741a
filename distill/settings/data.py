"""The corpus."""

from typing import Annotated, Literal

from pydantic import Field

from distill.settings.base import Count, Positive, Settings


class DataSettings(Settings):
    source: str | None = None
    """A JSONL file of prompts. Without one the target writes its own."""
    tokens: Count | None = None
    """Reply tokens to generate. Default: one reply to each prompt of the source, or 1,000,000 tokens without one."""
    minutes: Positive | None = None
    """Stop generating after about this long, even if `tokens` is not reached."""
    max_new_tokens: Count = 512
    """The longest reply."""
    max_length: Annotated[int, Field(ge=4)] = 4096
    """The longest prompt and reply together. Prompts that leave no room are dropped and counted."""
    validation: Annotated[float, Field(gt=0, le=0.5)] = 0.04
    """Share of the prompts that is held out."""
    states: Literal["auto", "online", "stored"] = "auto"
    """Hidden states from a target pass in each step, or kept on disk in int8. `auto` stores them on a CPU."""
    batch_size: Count | None = None
    """Replies generated at once. Default: what the memory holds, at most 128 on a CPU."""
    corpus: str | None = None
    """The corpus's folder, which several runs may share. Default: `corpus` in the output folder."""
