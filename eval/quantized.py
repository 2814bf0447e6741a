"""What quantising the target costs a drafter, and what training against the quantised target wins back.

    .venv/bin/python eval/quantized.py PROMPTS.jsonl --drafter runs/quickstart/drafter

At each precision the target writes replies, and the drafter is replayed on them. Then the drafter is fine-tuned twice
on the same budget: against the int4 target, and, to tell that from the gain of mere further training, against the
unquantised one. Both are replayed on the int4 target's replies, so that their difference is paired.
"""

import argparse
from pathlib import Path

from distill.corpus.states import OnlineStates
from distill.corpus.store import Example
from distill.decoding.loop import Decoder
from distill.evaluation.counters import gain, summarise
from distill.evaluation.live import first_turns
from distill.evaluation.replay import replay
from distill.evaluation.suites import load_suite
from distill.files import write_json
from distill.formats.checkpoint import Stored
from distill.pipeline import opened
from distill.recipe import load_recipe
from distill.sampling import Chance, Sampler
from distill.settings import DecodingSettings, EvalSettings, TargetSettings
from distill.target.loading import load_target

PRECISIONS = [None, "int8", "fp8", "nf4", "int4"]
SAMPLER, SHAPE = Sampler(0.7), DecodingSettings(drafts="sampled", verification="token")


def fine_tune(arguments: argparse.Namespace, quantize: str | None) -> str:
    keys = {
        "output": arguments.work / str(quantize),
        "target.model": Stored(arguments.drafter).target["model"],
        "target.quantize": quantize or "null",
        "drafter.init": arguments.drafter,
        "data.tokens": arguments.tokens,
        "train.epochs": 2,
        "train.optimizer": "muon",
        "train.learning_rate": 5e-4,
        "train.validations": 1,
        "eval.prompts": arguments.prompts,
        "eval.limit": "null",
        "seed": 1,
    }
    with opened(load_recipe("quickstart", [f"{key}={value}" for key, value in keys.items()])) as run:
        run.train()
        return str(run.drafter_folder)


def main(arguments: argparse.Namespace) -> None:
    prompts, rows = load_suite(EvalSettings(prompts=arguments.prompts)), []
    tuned = {f"fine-tuned against {name or 'unquantised'}": fine_tune(arguments, name) for name in (None, "int4")}
    print("|Target|Drafter|Accepted length [95%]|Gain over the row above [95%]|\n|---|---|---|---|")
    above = None
    for quantize in PRECISIONS:
        target = load_target(TargetSettings(**Stored(arguments.drafter).target, quantize=quantize))
        decoder = Decoder(target, SAMPLER, target.stop_tokens, batch_size=40)
        replies = decoder.generate(first_turns(target, prompts), 192, Chance(0, target.device))
        examples = [Example.of(reply.prompt, reply.tokens) for reply in replies]
        for name, folder in ({"as trained": arguments.drafter} | (tuned if quantize == "int4" else {})).items():
            drafter = Stored(folder).load(target)
            found = summarise(replay(drafter, target, examples, OnlineStates(target, drafter.taps), SAMPLER, SHAPE))
            length, change = [found["accepted_length"], *found["accepted_length_ci"]], above and gain(found, above)
            rows.append({"target": target.precision, "drafter": name, "accepted_length": length, "gain": change})
            shown = "{:+.2f} [{:+.2f}, {:+.2f}]".format(*change) if change else ""
            print("|{}|{}|{:.2f} [{:.2f}, {:.2f}]|{}|".format(target.precision, name, *length, shown), flush=True)
            above = found
    write_json(Path(__file__).parent / "results/quantized.json", {"each": "value, low, high", "rows": rows})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--tokens", type=int, default=60_000, help="of each fine-tuning corpus")
    parser.add_argument("--work", type=Path, default=Path("runs/quantized-benchmark"))
    main(parser.parse_args())
