"""The sections of a recipe. Each layer takes its own section; none of this imports torch."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Dtype = Literal["auto", "float32", "bfloat16"]
Engine = Literal["vllm", "sglang", "transformers"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class TargetSettings(Settings):
    model: str = Field(min_length=1)
    """Hub name or folder of a transformers causal language model."""
    revision: str | None = None
    """Branch, tag or commit on the hub."""
    dtype: Dtype = "auto"
    """`auto` is bfloat16 where the hardware computes in it, float32 elsewhere."""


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


class DrafterSettings(Settings):
    family: str | None = None
    """`eagle3`, `dflash`, `dspark` or `standalone`. Default: that of `init`, or `eagle3`."""
    init: str | None = None
    """Start from this drafter. For `standalone`, any small language model with the target's tokenizer."""
    start: Literal["copying", "random"] = "copying"
    """Without `init`: weights fitted in closed form to copy from the context, or random ones."""
    layers: Count | None = None
    """Layers of a block drafter (default 2), or the layers kept of a pruned target (default a quarter)."""
    taps: list[Count] | None = None
    """Target layers whose inputs the drafter reads. Default: an early, the middle and the last layer."""
    vocabulary: Literal["auto", "full"] | Annotated[int, Field(ge=2)] = "auto"
    """Tokens that the drafter can propose. `auto` weighs coverage against cost after training."""
    causal: bool = True
    """Whether a block drafter's slots see only earlier slots. If so, its drafts do not depend on the block's length."""


class LossSettings(Settings):
    name: str | dict[str, Positive] = "kl"
    """An objective, or a weighted sum: `0.9*kl + 0.1*ce` or `{kl: 0.9, ce: 0.1}`."""
    temperature: Positive | None = None
    """Of both distributions in the loss. Default: as served for `ce`, `tv`, `lk` and `bv`; else at least 1."""
    depth_weights: Literal["reach"] | Annotated[float, Field(gt=0, le=1)] | None = None
    """A decay per depth, or `reach`: a row counts by the accepted length that hangs on it. Default: by family."""
    shortlist: Annotated[int, Field(ge=0)] | None = None
    """Tokens sampled into each step's shortlist; 0 uses the whole vocabulary. Default: a sixteenth, 2,048 at least."""


class TrainSettings(Settings):
    steps: Annotated[int, Field(ge=0)] | None = None
    """Budget in optimiser steps. Give one of `steps`, `epochs` and `minutes`; the default is 3 epochs."""
    epochs: Positive | None = None
    """Budget in passes over the corpus."""
    minutes: Positive | None = None
    """Budget in wall-clock time, validation included."""
    depth: Annotated[int, Field(ge=1, le=32)] | None = None
    """Draft depth trained, and a block drafter's block. Default: `decoding.draft_tokens`."""
    optimizer: Literal["muon", "adamw"] | None = None
    """Default: Muon from scratch, AdamW for a pretrained start."""
    learning_rate: Positive | None = None
    """Peak rate. Default: by optimiser, width and start."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    """Decoupled decay of the matrices."""
    batch_tokens: Count | None = None
    """Reply tokens in an optimiser step. Default: by the size of the corpus."""
    micro_tokens: Count | None = None
    """Most tokens in one forward pass. Changes memory and speed, not results. Default: 1,024, on a GPU 8,192."""
    on_policy: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Share of each batch whose replies a standalone drafter writes itself."""
    validations: Count = 5
    """Times that accepted length is replayed during training."""
    validation_examples: Count = 64
    """Most held-out replies that are replayed."""
    save_steps: Count = 200
    """Steps between checkpoints. One is also written every ten minutes."""


class DecodingSettings(Settings):
    draft_tokens: Annotated[int, Field(ge=1, le=32)] = 3
    """Tokens drafted in a round."""
    drafts: Literal["argmax", "sampled"] = "argmax"
    """How the drafter picks its tokens. Most engines take the argmax."""
    verification: Literal["block", "token"] = "block"
    """The rule for sampled drafts. Both are lossless; block verification accepts more."""


class EvalSettings(Settings):
    prompts: str = "suite"
    """A JSONL file of prompts, or `suite` for the bundled one."""
    limit: Count | None = None
    """Use only this many prompts, spread evenly over the file."""
    max_new_tokens: Count = 192
    """The longest reply."""
    batch_size: Count = 16
    """Replies decoded at once when accepted length is measured. Speed is timed at batch 1."""


class ExportSettings(Settings):
    to: Annotated[list[Engine], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = ["vllm", "sglang"]
    """Engines to export for, each into a folder of its name under `export`."""


class RequestSettings(Settings):
    """Of one call to the decoder; not part of a recipe."""

    max_new_tokens: Count = 192
    seed: Seed = 0
