"""How drafts are made and verified."""

from typing import Annotated, Literal

from pydantic import Field

from distill.settings.base import Count, Seed, Settings


class DecodingSettings(Settings):
    draft_tokens: Annotated[int, Field(ge=1, le=32)] = 3
    """Tokens drafted in a round, or the depth of a tree."""
    drafts: Literal["argmax", "sampled"] = "argmax"
    """How the drafter picks its tokens. Most engines take the argmax."""
    verification: Literal["block", "token"] = "block"
    """The rule for sampled drafts. Both are lossless; block verification accepts more."""
    tree_nodes: Annotated[int, Field(ge=0, le=128)] = 0
    """Draft a tree of this many tokens, the drafter's likeliest; 0 drafts a chain."""
    lookup: bool = True
    """Whether a tree merges n-gram continuations with the drafter's."""
    confidence: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Drop drafted tokens whose estimated chance of being accepted is below this."""

    def describe(self) -> str:
        cut = f", cut below a confidence of {self.confidence:g}" if self.confidence else ""
        if not self.tree_nodes:
            return f"a chain of {self.draft_tokens} {self.drafts} draft{'s' * (self.draft_tokens > 1)}{cut}"
        return f"a tree of {self.tree_nodes} nodes, {self.draft_tokens} deep{', with n-gram lookup' * self.lookup}{cut}"


class RequestSettings(Settings):
    """Of one call to the decoder; not part of a recipe."""

    max_new_tokens: Count = 192
    seed: Seed = 0
