"""The report."""

from distill.settings.base import Columns, Count, Settings


class EvalSettings(Settings):
    prompts: str = "suite"
    """A file or hub name, `suite` for the bundled prompts, or `mt-bench`, `gsm8k`, `humaneval` or `spec-bench`."""
    columns: Columns = {}
    """Names of your prompts' columns, if they are unusual. Default: `data.columns`."""
    limit: Count | None = None
    """Use only this many prompts, spread evenly over the categories."""
    max_new_tokens: Count = 192
    """The longest reply."""
    batch_size: Count = 16
    """Replies decoded at once. Speed is timed at batch 1, 2, 4, … up to this."""
    quote: bool = False
    """Take the report's sample replies from your own prompts. Default: only from bundled or public ones."""
