"""The drafter."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from distill.settings.base import Count, Settings


class DrafterSettings(Settings):
    family: Annotated[str, StringConstraints(to_lower=True)] | None = None
    """`eagle3`, `dflash`, `dspark`, `standalone` or `mtp` (the target's own). Default: that of `init`, or `eagle3`."""
    init: str | None = None
    """Start from this drafter, ours or published, or from a small language model with the target's tokenizer."""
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
