"""What int8 states cost in accepted length: one training from stored states, and the same from exact ones.

    .venv/bin/python eval/peers/states.py PROMPTS.jsonl

Both take the same seed and steps on the corpus of `race.py`, and are scored as there.
"""

import argparse

import common
from race import Judge, brief

from distill.evaluation.counters import gain
from distill.pipeline import opened
from distill.recipe import load_recipe


def main(arguments: argparse.Namespace) -> None:
    recipe, folders = common.recipe(arguments.work, arguments.target, arguments.tokens), {}
    for states in ("stored", "online"):
        output = arguments.work / f"states-{states}-{arguments.steps}"
        overrides = [f"data.states={states}", f"train.steps={arguments.steps}", f"output={output}"]
        with opened(load_recipe(recipe, [*overrides, "train.validations=1", "drafter.vocabulary=full"])) as run:
            run.train()
        folders[states] = run.drafter_folder
    judge = Judge(run, arguments)
    scores = {states: judge.replayed(folder) for states, folder in folders.items()}
    result = {states: brief(score) for states, score in scores.items()}
    result["stored_over_online"] = gain(scores["stored"], scores["online"])
    print(result)
    common.report(arguments.results / "peers-states.json", result | {"steps": arguments.steps})


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("prompts", help="that neither trains on")
    parser.add_argument("--target", default=common.TARGET)
    parser.add_argument("--tokens", type=int, default=500_000, help="of the corpus")
    parser.add_argument("--steps", type=int, default=80)
    main(parser.parse_args())
