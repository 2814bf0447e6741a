"""The commands that decode with a drafter, and compare the results."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import distill
from distill.console import say
from distill.errors import DistillError
from distill.evaluation.tables import print_comparison, print_report
from distill.files import write_json
from distill.recipe import validate
from distill.settings import Dtype, EvalSettings, RequestSettings

if TYPE_CHECKING:
    pass

DrafterName = Annotated[str, Option(help="A folder, a hub name, ngram or none.")]
TargetName = Annotated[str | None, Option(help="A folder or hub name. Default: the one the drafter remembers.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. Default: the drafter's, or else the target's.")]
TopK = Annotated[int | None, Option(help="Keep the k likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Keep the fewest tokens that hold this much probability.")]
DraftTokens = Annotated[int | None, Option(help="Tokens drafted in a round. Default: the drafter's, or else 3.")]
Drafts = Annotated[str | None, Option(help="How the drafter picks its tokens: argmax or sampled.")]
Verification = Annotated[str | None, Option(help="The rule for sampled drafts: block or token.")]
MaxNewTokens = Annotated[int, Option(help="The longest reply.")]
Seed = Annotated[int, Option(help="Of the sampler.")]
Precision = Annotated[Dtype, Option(help="auto is bfloat16 where the hardware has it.")]


def evaluate(
    drafter: DrafterName,
    target: TargetName = None,
    prompts: Annotated[str, Option(help="A JSONL file, or suite for the bundled prompts.")] = "suite",
    out: Annotated[Path | None, Option(help="Folder for report.json. Default: a new one in runs.")] = None,
    limit: Annotated[int | None, Option(help="Use only this many prompts.")] = None,
    batch_size: Annotated[int, Option(help="Replies decoded at once.")] = EvalSettings().batch_size,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    draft_tokens: DraftTokens = None,
    drafts: Drafts = None,
    verification: Verification = None,
    max_new_tokens: MaxNewTokens = 192,
    seed: Seed = 0,
    dtype: Precision = "auto",
) -> None:
    """Measure accepted length and speed, beside n-gram lookup."""
    settings = {"prompts": prompts, "limit": limit, "batch_size": batch_size, "max_new_tokens": max_new_tokens}
    checked = validate(EvalSettings, settings)
    if out and out.exists() and not out.is_dir():
        raise DistillError(f"--out names a folder, but {out} is a file.")
    from distill.evaluation.live import load_suite

    load_suite(checked)  # a bad file is refused before the models load
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    decoding = {"draft_tokens": draft_tokens, "drafts": drafts, "verification": verification}
    report = distill.load(drafter, target, dtype, **sampling, **decoding).evaluate(seed=seed, **settings)
    print_report(report)
    out = out or next(path for n in range(1, sys.maxsize) if not (path := Path(f"runs/eval-{n}")).exists())
    write_json(out / "report.json", report)
    say(f"Wrote {out / 'report.json'}.")


def complete(
    drafter: DrafterName,
    prompt: Annotated[str, Option(help="The user's message.")],
    target: TargetName = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with the counters.")] = False,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    draft_tokens: DraftTokens = None,
    drafts: Drafts = None,
    verification: Verification = None,
    max_new_tokens: MaxNewTokens = 192,
    seed: Seed = 0,
    dtype: Precision = "auto",
) -> None:
    """Stream the target's reply to one prompt."""
    request = validate(RequestSettings, {"max_new_tokens": max_new_tokens, "seed": seed}).model_dump()
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    decoding = {"draft_tokens": draft_tokens, "drafts": drafts, "verification": verification}
    speculator = distill.load(drafter, target, dtype, **sampling, **decoding)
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
    print_comparison(reports)


COMMANDS = (evaluate, complete, compare)
