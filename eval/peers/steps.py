"""Speed and peak memory of a training step, beside speculators and SpecForge.

    .venv/bin/python eval/peers/steps.py [CASE ...]

All sides train drafters of one shape on the same examples, with the prompts masked out, on one thread and by CPU time.
A step is the forward and the backward pass and the side's own optimiser. The peers' figures are kept in `--work`.
"""

import argparse
import random
from dataclasses import asdict, dataclass
from pathlib import Path

import common
import torch

from distill import hardware
from distill.corpus.store import Example
from distill.files import digest, read_json
from distill.pipeline import opened
from distill.recipe import load_recipe
from distill.target.loading import Target

WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 8}
REDUCED = 8192
PER_PACK = 5  # examples in 1,024 tokens


@dataclass(frozen=True)
class Case:
    family: str
    wide: bool = False  # a random target like Qwen3-0.6B, with 151,936 tokens, in the place of SmolLM2-135M
    tokens: int = 1024  # in a step; more than this default are one long conversation
    steps: int = 4
    anchors: int = 0  # of a block drafter, in each example
    memory: bool = False


CASES = {
    "eagle3": Case("eagle3"),
    "dspark": Case("dspark", anchors=26),
    "eagle3-wide": Case("eagle3", wide=True, steps=2),
    "dspark-wide": Case("dspark", wide=True, steps=2, anchors=26),
    "memory-4k": Case("dspark", wide=True, tokens=4096, steps=1, anchors=512, memory=True),
    "memory-16k": Case("dspark", wide=True, tokens=16_384, steps=1, anchors=512, memory=True),
}


def packs(examples: list[Example], case: Case) -> list[list[Example]]:
    """Examples for each step, which fill `case.tokens` to within 2%, so that a packing peer pads next to nothing."""
    if case.memory:
        tokens, trained = (
            torch.cat([getattr(x, key) for x in examples])[: case.tokens] for key in ("tokens", "trained")
        )
        return [[Example(tokens, trained)]]
    rng, usable, found = random.Random(0), [x for x in examples if x.trained.sum() > 32], []
    while len(found) < case.steps:
        if 0.98 * case.tokens <= sum(map(len, some := rng.sample(usable, PER_PACK))) <= case.tokens:
            found.append(some)
    return found


def sides(case: Case, target: Target, examples: int) -> dict[str, tuple[str, dict]]:
    """The script and the options of each row. Drafters have our shape: 3 deep, or 2 layers and blocks of 7."""
    theirs, forge = {"total_seq_len": case.tokens}, {}
    if case.anchors:
        forge = {"num_layers": 2, "markov_rank": min(256, target.embedding.shape[1] // 64 * 8)}
        theirs |= forge | {"block_size": 7, "max_anchors": case.anchors * examples}
    rows = {
        "speculators": ("speculators", {"options": theirs | {"gradient_checkpointing": case.memory}}),
        "SpecForge": ("specforge", {"options": forge}),
        "ours": ("ours", {"options": {"shortlist": 0}}),
        "ours, shortlist": ("ours", {"options": {}, "count_flops": not case.memory}),
    }
    if case.memory:
        rows["SpecForge, chunks of 16 blocks"] = "specforge", {"options": forge | {"objective_chunk_blocks": 16}}
    elif not case.wide:
        rows["speculators, reduced"] = "speculators", {"options": theirs | {"draft_vocab_size": REDUCED}}
        rows["ours, reduced"] = "ours", {"options": {"shortlist": 0, "vocabulary": REDUCED}, "count_flops": True}
    return rows


def compare(
    case: Case, target: Target, taps: tuple[int, ...], groups: list[list[dict]], rows: dict, work: Path
) -> dict:
    """Runs each row in a process of its own, and gives its reply tokens per second or its peak memory."""
    work.mkdir(parents=True, exist_ok=True)
    torch.save(groups, work / "batches.pt")
    on_cpu = target.device.type == "cpu"
    warm_up = 0 if case.steps == 1 else 1 if on_cpu else 3
    shared = common.job(target, taps) | {"batches": work / "batches.pt", "warm_up": warm_up, "count_flops": False}
    shared |= {"family": case.family, "depth": 7 if case.anchors else 3, "anchors": case.anchors}
    shared["most_bytes"] = on_cpu and hardware.memory(target.device) // 2
    tokens, results = sum(int(x["trained"].sum()) for group in groups[warm_up:] for x in group), {}
    for name, (side, options) in rows.items():
        job, stem = shared | options, work / name.replace(", ", "-").replace(" ", "-")
        key = digest(repr(case), options, common.SOURCE * (side == "ours"))
        # Our trainer keeps its pages itself. The peers get the same, but where it would count against their memory.
        environment = {} if case.memory or side == "ours" else common.KEEP_PAGES

        def run(side=side, job=job, stem=stem, environment=environment) -> dict:
            try:
                return common.run_side(side, job.get("task", "steps"), job, stem.with_suffix(".log"), environment)
            except common.OutOfMemory:
                return {"out_of_memory": True, "limit_bytes": job["most_bytes"] or hardware.memory(target.device)}

        row = results[name] = common.kept(Path(f"{stem}-{key:x}.json"), run) | {"options": options["options"]}
        if "seconds" in row:
            row["tokens_per_second"] = tokens / sum(row["seconds"])
        if "machine_flops" in row:
            row["share_of_product_rate"] = row["last_step_flops"] / row["seconds"][-1] / row["machine_flops"]
        if on_cpu and not case.memory:
            row.pop("peak_bytes", None)
        shown = ("tokens_per_second", "share_of_product_rate", "peak_bytes", "trained_weights", "out_of_memory")
        print(work.name, name, {key: round(row[key], 2) for key in shown if key in row}, flush=True)
    return asdict(case) | {"sides": results}


def main(arguments: argparse.Namespace) -> None:
    work, path = arguments.work, arguments.results / "peers-steps.json"
    with opened(load_recipe(common.recipe(work, common.TARGET, 20_000), [f"output={work / 'steps/run'}"])) as run:
        examples, source = run.generate()
    results = read_json(path)["cases"] if path.exists() else {}
    for name in arguments.cases or CASES:
        case = CASES[name]
        target, taps = (common.random_target(work / "wide", **WIDE), (1, 2, 3)) if case.wide else (run.target, run.taps)
        groups = [
            [common.with_random_states(x, target) if case.wide else common.plain(x, source) for x in pack]
            for pack in packs(examples, case)
        ]
        rows = {key: row for key, row in sides(case, target, len(groups[0])).items() if key not in arguments.skip}
        results[name] = compare(case, target, taps, groups, rows, work / "steps" / name)
        common.report(path, {"cases": results})


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--skip", nargs="*", default=[], metavar="ROW", help="such as 'ours, reduced'")
    main(parser.parse_args())
