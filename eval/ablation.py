"""Families, objectives, optimisers and starts, trained for equal time on one shared corpus.

    .venv/bin/python eval/ablation.py [SUITE ...]

Each variant trains on one thread, two at a time, and is scored by replay on the corpus's validation split. Results go
to eval/results/, and the tables of docs/benchmarks.md to standard output.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from distill import hardware
from distill.corpus.store import split
from distill.evaluation.counters import gain, summarise
from distill.evaluation.replay import replay
from distill.files import digest, write_json
from distill.formats.checkpoint import Stored
from distill.pipeline import opened
from distill.recipe import load_recipe
from distill.settings import DecodingSettings

HERE = Path(__file__).parent
SOURCE = [path.read_text(encoding="utf-8") for path in sorted(HERE.parent.glob("distill/**/*.py"))]  # keys the runs
SCORED = 64  # validation replies
VARIANTS = {
    "defaults": "",
    "loss temperature 0.7": "loss.temperature=0.7",
    "lk": "loss.name=lk",
    "tv": "loss.name=tv",
    "bv": "loss.name=bv",
    "reach weights": "loss.depth_weights=reach",
    "no shortlist": "loss.shortlist=0",
    "AdamW": "train.optimizer=adamw",
    "random start": "drafter.start=random",
    "random start, AdamW": "drafter.start=random train.optimizer=adamw",
    "DSpark": "drafter.family=dspark",
    "DSpark, random start": "drafter.family=dspark drafter.start=random",
    "DSpark, bidirectional": "drafter.family=dspark drafter.causal=false",
    "DFlash": "drafter.family=dflash",
}
RIVALS = ["defaults", "lk", "random start", "DSpark"]
SUITES = {  # target, corpus tokens, minutes of training, variants
    "base": ("HuggingFaceTB/SmolLM2-135M-Instruct", 250_000, 1, list(VARIANTS)),
    "longer": ("HuggingFaceTB/SmolLM2-135M-Instruct", 250_000, 4, RIVALS),
    "larger": ("HuggingFaceTB/SmolLM2-360M-Instruct", 100_000, 1.5, RIVALS),
}


def score(shared: list[str], work: Path, name: str) -> dict:
    torch.set_num_threads(1)
    overrides = [*shared, *VARIANTS[name].split()]
    with opened(load_recipe("quickstart", [*overrides, f"output={work / f'{digest(overrides, SOURCE):x}'}"])) as run:
        run.train()
        examples, source = run.generate()
        validation = split(examples, run.recipe.data.validation)[1][:SCORED]
        drafter = Stored(str(run.drafter_folder)).load(run.target)
        last = json.loads((run.output.folder / "metrics.jsonl").read_text().splitlines()[-1])
        result = {"overrides": VARIANTS[name], "trained_tokens": last["tokens"]}
        for drafts in ("argmax", "sampled"):
            settings = DecodingSettings(drafts=drafts)
            result[drafts] = summarise(replay(drafter, run.target, validation, source, run.sampler, settings))
        return result


def run_suite(suite: str, work: Path) -> None:
    model, tokens, minutes, names = SUITES[suite]
    shared = [f"target.model={model}", f"data.corpus={work / Path(model).name}", f"data.tokens={tokens}"]
    shared += ["data.validation=0.08", f"train.minutes={minutes}", "train.validations=1", "train.validation_examples=6"]
    shared += ["drafter.vocabulary=full"]
    with opened(load_recipe("quickstart", [*shared, f"output={work / suite}"])) as run:
        run.generate()
        machine = f"{hardware.describe(run.target.device)}, {run.target.dtype}"
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        results = dict(zip(names, pool.map(partial(score, shared, work), names), strict=True))

    print(f"\n|{suite}|Tokens trained|Argmax drafts|Gain [95%]|Sampled drafts|Gain [95%]|\n|---|--:|--:|---|--:|---|")
    rows = {}
    for name, result in results.items():
        rows[name], cells = dict(result), [name, f"{result['trained_tokens'] / 1000:.0f}k"]
        for drafts in ("argmax", "sampled"):
            length, difference = result[drafts]["accepted_length"], gain(result[drafts], results["defaults"][drafts])
            rows[name][drafts] = {"accepted_length": length, "gain_low_high": difference}
            cells += [f"{length:.2f}", "{:+.2f} [{:+.2f}, {:+.2f}]".format(*difference) if name != "defaults" else ""]
        print(f"|{'|'.join(cells)}|")
    about = {"target": model, "corpus_tokens": tokens, "minutes": minutes, "hardware": machine}
    write_json(HERE / "results" / f"ablation-{suite}.json", about | {"variants": rows})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--work", type=Path, default=Path("runs/ablation"), help="for corpora and drafters")
    arguments = parser.parse_args()
    for name in arguments.suites or SUITES:
        run_suite(name, arguments.work)
