"""The objective and the trainer."""

from typing import Annotated, Literal

from pydantic import Field

from distill.settings.base import Count, Positive, Settings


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
    """Reply tokens in an optimiser step, of all processes together. Default: by the size of the corpus."""
    micro_tokens: Count | None = None
    """Most tokens in one forward pass. Changes memory and speed, not results. Default: 1,024, on a GPU 8,192."""
    on_policy: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Share of each batch whose replies a standalone drafter writes itself."""
    validations: Count = 5
    """Times that accepted length is replayed during training; fewer if they would take over 5% of `minutes`."""
    validation_examples: Count = 64
    """Most held-out replies that are replayed."""
    save_steps: Count = 200
    """Steps between checkpoints. One is also written every ten minutes."""
    wandb: Annotated[str, Field(pattern=r"^([^/\\#?%:]+/)?[^/\\#?%:]+$", max_length=128)] | None = None
    """Log to this Weights & Biases project, given as `project` or `team/project`. Default: log to no service."""
