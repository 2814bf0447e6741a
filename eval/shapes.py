"""One drafter's accepted length in chains and in trees.

.venv/bin/python eval/shapes.py PROMPTS.jsonl --drafter runs/quickstart/drafter
"""

import argparse
from dataclasses import replace
from pathlib import Path

import distill
from distill.evaluation.live import measure
from distill.evaluation.suites import load_suite
from distill.files import write_json
from distill.settings import DecodingSettings, EvalSettings

SHAPES = [
    DecodingSettings(draft_tokens=3),
    DecodingSettings(draft_tokens=3, drafts="sampled"),
    DecodingSettings(draft_tokens=7, tree_nodes=16, lookup=False),
    DecodingSettings(draft_tokens=7, tree_nodes=16),
]


def main(arguments: argparse.Namespace) -> None:
    speculator, prompts = distill.load(arguments.drafter), load_suite(EvalSettings(prompts=arguments.prompts))
    rows = {}
    print("|Draft|Accepted length [95%]|\n|---|---|")
    for shape in SHAPES:
        found = measure(replace(speculator.decoder, settings=shape), speculator.target, prompts, 192, 0)
        rows[shape.describe()] = row = [found["accepted_length"], *found["accepted_length_ci"]]
        print("|{}|{:.2f} [{:.2f}, {:.2f}]|".format(shape.describe(), *row), flush=True)
    write_json(Path(__file__).parent / "results/shapes.json", {"each": "value, low, high", "rows": rows})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("--drafter", required=True)
    main(parser.parse_args())
