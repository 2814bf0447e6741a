"""What distillation adds to SmolLM2-135M as a drafter for SmolLM2-360M-Instruct.

    .venv/bin/python eval/standalone.py PROMPTS.jsonl

The base and the chat model are each measured as they come, and after `recipes/standalone.yaml` with KL and with TV:
live, and by replay on one set of the target's replies, which takes the luck of the sampled text out of the gain.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import torch

from distill.corpus.store import Example
from distill.decoding.loop import Decoder
from distill.evaluation.counters import gain, summarise
from distill.evaluation.live import first_turns, measure
from distill.evaluation.replay import replay
from distill.files import write_json
from distill.formats.checkpoint import Stored
from distill.pipeline import opened
from distill.recipe import load_recipe
from distill.sampling import Chance
from distill.target.model import States

STARTS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"]
LOSSES = ["kl", "tv", "undistilled"]
BATCH, LIMIT = 40, 192


def recipe(arguments: argparse.Namespace, name: str, *overrides: str):
    shared = f"eval.prompts={arguments.prompts}", f"data.corpus={arguments.corpus}", f"output={arguments.work / name}"
    return load_recipe("standalone", [*shared, *overrides])


def score(arguments: argparse.Namespace, job: tuple[str, str]) -> dict:
    torch.set_num_threads(1)
    loss, start = job
    overrides = [f"drafter.init={start}", *([] if loss == "undistilled" else [f"loss.name={loss}"])]
    with opened(recipe(arguments, f"{Path(start).name}-{loss}", *overrides)) as run:
        if loss != "undistilled":
            run.train()
        target, settings = run.target, run.recipe.decoding
        drafter = (run.start if loss == "undistilled" else Stored(str(run.drafter_folder)).load(target)).freeze(
            target.dtype
        )
        replies = torch.load(arguments.work / "replies.pt")
        examples = [Example.of(prompt, tokens, index) for index, (prompt, tokens, _) in enumerate(replies)]

        def source(some: list[Example]) -> States:
            final = torch.nn.utils.rnn.pad_sequence([replies[e.group][2] for e in some], batch_first=True)
            return States(final[:, :, None][:, :, :0], final)

        decoder = Decoder(target, run.sampler, target.stop_tokens, drafter, settings, BATCH)
        return {
            "live": measure(decoder, target, run.suite, LIMIT, 0),
            "replay": summarise(replay(drafter, target, examples, source, run.sampler, settings)),
        }


def main(arguments: argparse.Namespace) -> None:
    with opened(recipe(arguments, "shared")) as run:
        run.generate()
        target = run.target
        plain = Decoder(target, run.sampler, target.stop_tokens, batch_size=2 * BATCH, keep_taps=())
        replies = plain.generate(first_turns(target, run.suite), LIMIT, Chance(1, target.device))
        kept = [(r.prompt, r.tokens, r.states.final[[*range(len(r.prompt + r.tokens) - 1), 0]]) for r in replies]
        torch.save(kept, arguments.work / "replies.pt")
    jobs = list(product(LOSSES, STARTS))
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        results = dict(zip(jobs, pool.map(partial(score, arguments), jobs), strict=True))

    print("|Start|Loss|Live [95%]|Live gain [95%]|Replayed gain [95%]|\n|---|---|---|---|---|")
    rows = []
    for start, loss in product(STARTS, sorted(LOSSES, key=lambda name: name != "undistilled")):
        result, before = results[loss, start], results["undistilled", start]
        live = [result["live"]["accepted_length"], *result["live"]["accepted_length_ci"]]
        gains = {f"{method}_gain": gain(result[method], before[method]) for method in result}
        rows.append({"start": start, "loss": loss, "live": live, **gains})
        cells = ["{:+.3f} [{:+.3f}, {:+.3f}]".format(*g) if result is not before else "" for g in gains.values()]
        print("|{}|{}|{:.2f} [{:.2f}, {:.2f}]|{}|{}|".format(Path(start).name, loss, *live, *cells))
    write_json(Path(__file__).parent / "results/standalone.json", {"each": "value, low, high", "rows": rows})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/standalone-benchmark"))
    parser.add_argument("--corpus", type=Path, default=Path("runs/ablation/SmolLM2-360M-Instruct"))
    main(parser.parse_args())
