"""How drafts are made and verified."""

from typing import Annotated, Literal

from pydantic import Field

from distill.settings.base import Count, Seed, Settings


class DecodingSettings(Settings):
    draft_tokens: Annotated[int, Field(ge=1, le=32)] = 3
    """Tokens drafted in a round."""
    drafts: Literal["argmax", "sampled"] = "argmax"
    """How the drafter picks its tokens. Most engines take the argmax."""
    verification: Literal["block", "token"] = "block"
    """The rule for sampled drafts. Both are lossless; block verification accepts more."""


class RequestSettings(Settings):
    """Of one call to the decoder; not part of a recipe."""

    max_new_tokens: Count = 192
    seed: Seed = 0
