"""The corpus."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from distill.errors import DistillError
from distill.settings.base import Columns, Count, Positive, Settings

KEY_VARIABLE = "DISTILL_API_KEY"  # not OPENAI_API_KEY, which is another service's secret


def check_address(url: str) -> None:
    if "@" in url or "?" in url:
        raise DistillError(f"A server's address is printed and stored, so it takes no key: set {KEY_VARIABLE}.")


class DataSettings(Settings):
    source: str | list[str] | dict[str, Positive] | None = None
    """A file, folder, glob or hub name; a list of them; or `{name: weight}`. Without one the target writes prompts."""
    columns: Columns = {}
    """The source's names for what it holds, if they are unusual: `{prompt: body, completion: resolution}`."""
    rows: Count | None = None
    """Read only the first rows of each source."""
    replies: Literal["regenerate", "given"] = "regenerate"
    """The target writes every reply anew. `given` keeps the source's, for logs that the target wrote."""
    server: str | None = None
    """URL of a vLLM, SGLang or llama.cpp server that writes the replies. Its key comes from `DISTILL_API_KEY`."""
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
    """Replies generated at once. Default: what the memory holds, at most 128 on a CPU; 64 from a server."""
    corpus: str | None = None
    """The corpus's folder, which several runs may share. Default: `corpus` in the output folder."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.replies == "given" and (self.server or not self.source):
            raise DistillError("`data.replies: given` needs a `data.source`, and no `data.server`.")
        check_address(self.server or "")
        return self
