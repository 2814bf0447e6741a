"""Accepted length against training time: our trainer beside speculators' EAGLE-3 and DSpark, on one corpus.

    .venv/bin/python eval/peers/race.py PROMPTS.jsonl        # over an hour of one core

Everything trains on one thread, by CPU time. A peer trains once and saves snapshots on its way; our schedule depends on
the budget, so each of our points is a run of its own, set-up and validation included. All are scored by replay on the
same target replies to the prompts, and each side's last drafter also live. Finished parts are kept in `--work`: after a
change to `distill/`, only our side runs again.
"""

import argparse
import json
from pathlib import Path

import common
import torch
from chart import draw
from common import REPLY_TOKENS, SOURCE, kept

from distill.corpus.store import Example, split
from distill.decoding.loop import Decoder
from distill.evaluation.counters import Counters, gain, summarise
from distill.evaluation.live import first_turns
from distill.evaluation.replay import replay
from distill.evaluation.suites import load_suite
from distill.files import atomic, digest
from distill.formats.checkpoint import Stored
from distill.pipeline import Run, opened
from distill.recipe import load_recipe
from distill.sampling import Chance
from distill.settings import DecodingSettings, EvalSettings
from distill.target.model import States

# Without flex attention its masks are dense, and a pack costs its length squared. The whole vocabulary, its default,
# would cost it most of its steps.
ON_A_CPU = {"total_seq_len": 1024, "draft_vocab_size": 8192}
PEERS = {
    "speculators EAGLE-3": ("eagle3", ON_A_CPU),
    "speculators DSpark": ("dspark", ON_A_CPU | {"max_anchors": 128}),
}
OURS = "draft-distill"
SNAPSHOTS = 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1  # shares of the peers' time


def train_peer(name: str, run: Run, arguments: argparse.Namespace) -> list[dict]:
    examples, (family, options) = arguments.work / "examples", PEERS[name]
    if not examples.exists():
        corpus, source = run.generate()
        training = split(corpus, run.recipe.data.validation)[0]
        with atomic(examples) as scratch:
            scratch.mkdir()
            for at in range(0, len(training), 256):
                torch.save([common.plain(x, source) for x in training[at : at + 256]], scratch / f"{at:07}.pt")
    folder = arguments.work / f"speculators-{family}-{arguments.minutes:g}"
    job = common.job(run.target, run.taps) | {"family": family, "options": options, "examples": examples}
    job |= {"minutes": [share * arguments.minutes for share in SNAPSHOTS], "output": folder}
    points = kept(
        folder / "points.json", lambda: common.run_side("speculators", "race", job, folder / "log", common.KEEP_PAGES)
    )
    return [point | {"drafter": folder / point["drafter"]} for point in points]


def train_ours(recipe: Path, minutes: float, work: Path) -> dict:
    folder = work / f"ours-{SOURCE}-{minutes:g}"
    job = {"recipe": recipe, "overrides": [f"train.minutes={minutes}", f"output={folder / 'run'}"]}
    point = kept(folder / "point.json", lambda: common.run_side("ours", "race", job, folder / "log", {}))
    return point | {"drafter": folder / "run/drafter"}


class Judge:
    """Scores any drafter on the same prompts, with exact states and our decoder's defaults."""

    def __init__(self, run: Run, arguments: argparse.Namespace) -> None:
        self.target, self.sampler = run.target, run.sampler
        self.prompts = first_turns(run.target, load_suite(EvalSettings(prompts=arguments.prompts)))
        self.key = f"{digest(self.prompts):x}"
        replies = kept(arguments.work / f"replies-{self.key}.json", lambda: [r.tokens for r in self.decode(None)])
        self.examples = [Example.of(prompt, reply) for prompt, reply in zip(self.prompts, replies, strict=True)]
        self.taps, self.states = run.taps, {}

    def decode(self, drafter: object) -> list:
        decoder = Decoder(self.target, self.sampler, self.target.stop_tokens, drafter, batch_size=40)
        return decoder.generate(self.prompts, REPLY_TOKENS, Chance(0, self.target.device))

    def source(self, examples: list[Example]) -> States:
        if (key := tuple(map(id, examples))) not in self.states:
            tokens = torch.nn.utils.rnn.pad_sequence([x.tokens.long() for x in examples], batch_first=True)
            self.states[key] = self.target.states(tokens.to(self.target.device), self.taps)
        return self.states[key]

    def replayed(self, folder: Path) -> dict:
        def compute() -> dict:
            drafter, decoding = Stored(str(folder)).load(self.target), DecodingSettings()
            return summarise(replay(drafter, self.target, self.examples, self.source, self.sampler, decoding))

        return kept(folder / f"replayed-{self.key}.json", compute)

    def live(self, folder: Path) -> dict:
        def compute() -> dict:
            replies = self.decode(Stored(str(folder)).load(self.target).freeze(self.target.dtype))
            depth = DecodingSettings().draft_tokens
            return summarise([Counters.of(reply.accepted, depth, len(reply.tokens)) for reply in replies])

        return kept(folder / f"live-{self.key}.json", compute)


def brief(figures: dict) -> dict:
    return {key: figures[key] for key in ("accepted_length", "accepted_length_ci")}


def main(arguments: argparse.Namespace) -> None:
    work = arguments.work
    recipe = common.recipe(work, arguments.target, arguments.tokens)
    with opened(load_recipe(recipe, [f"output={work / 'shared'}"])) as run:
        corpus_tokens = sum(int(example.trained.sum()) for example in run.generate()[0])
    peers = [name for name, (family, _) in PEERS.items() if family in arguments.peers]
    curves = {name: train_peer(name, run, arguments) for name in peers}
    curves[OURS] = [train_ours(recipe, minutes, work) for minutes in arguments.budgets]
    judge, sides = Judge(run, arguments), {}
    scores = {name: [judge.replayed(point["drafter"]) for point in points] for name, points in curves.items()}
    best = max((score for name in peers for score in scores[name]), key=lambda score: score["accepted_length"])
    for name, points in curves.items():
        sides[name] = {
            "changed": PEERS[name][1] if name in PEERS else {},
            "curve": [
                {"seconds": point["seconds"], "tokens": point["tokens"], "over_best_peer": gain(score, best)}
                | brief(score)
                for point, score in zip(points, scores[name], strict=True)
            ],
            "last_live": brief(judge.live(points[-1]["drafter"])),
        }
        print(name, json.dumps(sides[name], indent=1))
    about = {"target": arguments.target, "corpus_tokens": corpus_tokens, "prompts": len(judge.prompts)}
    common.report(arguments.results / "peers-race.json", about | {"sides": sides})
    draw({name: side["curve"] for name, side in sides.items()}, OURS, arguments.results / "peers-race.svg")


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("prompts", help="that no side trains on")
    parser.add_argument("--target", default=common.TARGET)
    parser.add_argument("--tokens", type=int, default=500_000, help="of the corpus")
    parser.add_argument("--minutes", type=float, default=20, help="of each peer's training")
    parser.add_argument("--peers", nargs="+", choices=["eagle3", "dspark"], default=["eagle3", "dspark"])
    parser.add_argument("--budgets", nargs="+", type=float, default=[1.25, 2.5, 5], help="minutes of our runs")
    main(parser.parse_args())
