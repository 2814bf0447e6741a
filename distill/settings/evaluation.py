"""The report."""

from distill.settings.base import Count, Settings


class EvalSettings(Settings):
    prompts: str = "suite"
    """A JSONL file of prompts, or `suite` for the bundled one."""
    limit: Count | None = None
    """Use only this many prompts, spread evenly over the file."""
    max_new_tokens: Count = 192
    """The longest reply."""
    batch_size: Count = 16
    """Replies decoded at once when accepted length is measured. Speed is timed at batch 1."""
