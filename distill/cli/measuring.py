"""The commands that decode with a drafter, and compare the results."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import distill
from distill.cli.printing import print_report, show
from distill.console import say
from distill.evaluation.page import check_out, read_report, run_of, write_report
from distill.evaluation.suites import load_suite
from distill.evaluation.tables import comparison
from distill.recipe import from_options, validate
from distill.settings import EvalSettings, RequestSettings

DrafterName = Annotated[str, Option(help="A folder, a hub name, ngram or none.")]
MaxNewTokens = Annotated[int, Option(help="The longest reply.")]
Seed = Annotated[int, Option(help="Of the sampler.")]
LOADING: dict[str, dict[str, tuple[Any, str]]] = {  # keywords of `distill.load`, under their headings in the help
    "Target": {
        "target": (str, "A folder or hub name. Default: the one the drafter remembers."),
        "adapter": (str, "Its LoRA adapter. Default: the one the drafter remembers."),
        "system": (str, "A system prompt. Default: the one the drafter remembers."),
        "dtype": (str, "float32, bfloat16 or auto (the default): bfloat16 where the hardware has it."),
        "quantize": (str, "Round its weights as it loads: int8, fp8, int4 or nf4."),
        "trust_remote_code": (bool, "Run the Python code that comes with the target."),
    },
    "Sampler (default: the drafter's, or else the target's)": {
        "temperature": (float, "0 is greedy."),
        "top_k": (int, "Keep the k likeliest tokens."),
        "top_p": (float, "Keep the fewest tokens that hold this much probability."),
        "min_p": (float, "Drop tokens less likely than this share of the likeliest."),
        "repetition_penalty": (float, "As in transformers; 1 is none."),
    },
    "Drafts": {
        "draft_tokens": (int, "The length of a chain, or the depth of a tree."),
        "tree_nodes": (int, "Draft a tree of this many tokens; 0 is a chain."),
        "lookup": (bool, "Merge n-gram continuations into the tree."),
        "confidence": (float, "Cut a draft where its chance falls below this; 0 never cuts."),
        "drafts": (str, "How the drafter picks its tokens: argmax or sampled."),
        "verification": (str, "The rule for sampled drafts: block or token."),
    },
}


def with_loading(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the options of `LOADING` in place of the command's `**loading`, which gets those that are given."""

    @wraps(command)
    def call(**arguments: Any) -> None:
        command(**{name: value for name, value in arguments.items() if value is not None})

    *own, _ = signature(command).parameters.values()
    for heading, options in LOADING.items():
        for name, (kind, words) in options.items():
            option = Annotated[kind | None, Option(help=words, rich_help_panel=heading)]  # type: ignore[valid-type]
            own.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=option))
    call.__signature__ = signature(command).replace(parameters=own)  # type: ignore[attr-defined]
    return call


@with_loading
def evaluate(
    drafter: DrafterName,
    prompts: Annotated[
        str, Option(help="A file, suite (the bundled prompts), mt-bench, gsm8k, humaneval or spec-bench.")
    ] = "suite",
    out: Annotated[Path | None, Option(help="Folder for report.json and .html. Default: a new one in runs.")] = None,
    columns: Annotated[str | None, Option(help="Unusual names of the file's columns: '{prompt: body}'.")] = None,
    limit: Annotated[int | None, Option(help="Use only this many prompts.")] = None,
    batch_size: Annotated[int, Option(help="The largest batch to decode and time.")] = EvalSettings().batch_size,
    quote: Annotated[bool, Option("--quote", help="Let the report quote your own prompts and their replies.")] = False,
    endpoint: Annotated[
        str | None,
        Option(
            help="A running vLLM, SGLang or llama.cpp server with this drafter. Key: DISTILL_API_KEY.", metavar="URL"
        ),
    ] = None,
    max_new_tokens: MaxNewTokens = 192,
    seed: Seed = 0,
    **loading: Any,
) -> None:
    """Measure what a drafter gains and costs, beside n-gram lookup."""
    mapped = from_options(EvalSettings, "eval", {"columns": columns}).columns
    settings: dict[str, Any] = {"columns": mapped, "quote": quote}
    settings |= {"prompts": prompts, "limit": limit, "batch_size": batch_size, "max_new_tokens": max_new_tokens}
    if out:
        check_out(out := out.expanduser())
    suite = load_suite(validate(EvalSettings, settings))  # a bad file or server is refused before the models load
    from distill import ranks
    from distill.api import FREE_DRAFTERS
    from distill.evaluation.endpoint import Endpoint
    from distill.formats.checkpoint import Stored
    from distill.training.launch import launched

    server = Endpoint(endpoint) if endpoint else None
    if server and drafter not in FREE_DRAFTERS:
        loading = server.drafting(Stored(drafter).family) | loading
    with launched():
        speculator = distill.load(drafter, **loading)
        report = speculator.evaluate(seed=seed, **settings)
    if ranks.rank():
        return
    try:
        if server:
            asked = suite, speculator.decoder.sampler, max_new_tokens, seed, report["draft_tokens"]
            report["endpoint"] = server.measure(speculator.target, *asked)
    finally:  # a server that fails does not cost our own figures
        out = out or next(path for n in range(1, sys.maxsize) if not (path := Path(f"runs/eval-{n}")).exists())
        print_report(write_report(report, out, run_of(drafter)))
        say(f"Wrote {out / 'report.html'} and report.json.")


@with_loading
def complete(
    drafter: DrafterName,
    prompt: Annotated[str, Option(help="The user's message.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with the counters.")] = False,
    max_new_tokens: MaxNewTokens = 192,
    seed: Seed = 0,
    **loading: Any,
) -> None:
    """Stream the target's reply to one prompt."""
    request = validate(RequestSettings, {"max_new_tokens": max_new_tokens, "seed": seed}).model_dump()
    speculator = distill.load(drafter, **loading)
    if as_json:
        print(json.dumps(asdict(speculator.generate(prompt, **request))))
        return
    shown = 0
    for so_far in speculator.stream(prompt, **request):
        print(so_far.text[shown:], end="", flush=True)
        shown = max(shown, len(so_far.text))
    print(flush=True)
    length = 1 + so_far.accepted / max(1, so_far.rounds)
    say(f"{len(so_far.token_ids)} tokens in {so_far.seconds:.1f} s; accepted length {length:.2f}.")


def compare(
    reports: Annotated[list[Path], Argument(metavar="REPORT_DIR...", help="Folders with a report.json.")],
) -> None:
    """Put reports side by side, with their intervals."""
    show(comparison(list(map(str, reports)), [read_report(place.expanduser()) for place in reports]))


COMMANDS = (evaluate, complete, compare)
