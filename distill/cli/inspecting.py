"""The command that shows what a data file trains on."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import Annotated, Any

from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from distill.cli.printing import plain
from distill.console import say
from distill.corpus.reader import stream, summary
from distill.errors import DistillError
from distill.recipe import from_options
from distill.settings import DataSettings, TargetSettings


def inspect(
    source: Annotated[str, Argument(metavar="FILE", help="A file, folder, glob or hub name.")],
    target: Annotated[str, Option(help="A folder or hub name. Only its tokenizer and config are read.")],
    as_json: Annotated[bool, Option("--json", help="Print every example as a line of JSON.")] = False,
    show: Annotated[int, Option(min=0, help="Examples to print. The totals cover all.")] = 5,
    rows: Annotated[str | None, Option(metavar="N", help="Read only the first rows.")] = None,
    columns: Annotated[str | None, Option(help="As data.columns: '{prompt: body}'.")] = None,
    max_length: Annotated[str | None, Option(metavar="N", help="As data.max_length.")] = None,
    system: Annotated[str | None, Option(help="As target.system.")] = None,
    template_args: Annotated[str | None, Option(help="As target.template_args: '{enable_thinking: false}'.")] = None,
    revision: Annotated[str | None, Option(help="As target.revision.")] = None,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the tokenizer's own code.")] = False,
) -> None:
    """Show a file's examples as the target sees them, with the given replies marked as trained."""
    data = from_options(DataSettings, "data", {"rows": rows, "columns": columns, "max_length": max_length})
    options = {"model": target, "revision": revision, "system": system, "template_args": template_args}
    options["trust_remote_code"] = str(trust_remote_code)
    settings, notes, totals = from_options(TargetSettings, "target", options), Counter[str](), Counter[str]()
    prompts = stream(source, data.columns, notes, data.rows)
    prompts = chain([next(prompts)], prompts)  # a wrong file is refused before the slow imports

    from distill.corpus.dialogue import Dialogue
    from distill.target.chat import Chat
    from distill.target.pretrained import load_config, load_tokenizer

    chat, limit = Chat.of(load_tokenizer(settings), settings), data.max_length
    with suppress(DistillError):  # a tokenizer alone will do
        config = load_config(settings).get_text_config(decoder=True)
        limit = min(limit, getattr(config, "max_position_embeddings", None) or limit)
    screen = Console(soft_wrap=True)
    for prompt in prompts:
        examples = Dialogue(chat, prompt, limit, notes).examples
        if not examples and not prompt.ending and (asking := Dialogue(chat, prompt, limit, Counter(), set()).asking):
            examples = [(asking, [False] * len(asking))]  # the target will write the reply
        totals["conversations"] += 1
        for tokens, trained in examples:
            totals.update(examples=1, tokens=len(tokens), trained=sum(trained))
            if as_json:
                said = "".join(text for text, is_trained in _spans(chat.tokenizer, tokens, trained) if is_trained)
                mask = list(map(int, trained))
                print(json.dumps({"token_ids": tokens, "trained": mask, "trained_text": said}))
            elif totals["examples"] <= show:
                heading = f"{prompt.place}: {sum(trained):,} of {len(tokens):,} tokens trained"
                screen.print(plain(heading, screen), style="bold")
                screen.print(_marked(_spans(chat.tokenizer, tokens, trained), screen), end="\n\n")
    counts = "{conversations:,} conversations, {examples:,} examples, {tokens:,} tokens, {trained:,} trained."
    (say if as_json else print)(counts.format_map(totals) + summary(notes))


def _spans(tokenizer: Any, tokens: list[int], trained: list[bool]) -> Iterator[tuple[str, bool]]:
    for is_trained, run in groupby(zip(tokens, trained, strict=True), lambda pair: pair[1]):
        yield tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False), is_trained


def _marked(spans: Iterator[tuple[str, bool]], screen: Console) -> Text:
    """Trained tokens are green, or in [[brackets]] where there is no colour."""
    marked, colourless = Text(), screen.color_system is None or screen.no_color
    for text, is_trained in spans:
        shown = plain(f"[[{text}]]" if is_trained and colourless else text, screen)
        marked.append(shown.plain, "green" if is_trained else "dim")
    return marked


COMMANDS = (inspect,)
