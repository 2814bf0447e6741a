"""Holds the report's speed-ups against a stopwatch around whole replies, and times the report itself.

python eval/cost.py runs/quickstart/drafter
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import distill
from distill.evaluation.live import first_turns
from distill.evaluation.suites import load_suite, spread
from distill.files import write_json
from distill.sampling import Chance
from distill.settings import EvalSettings

parser = argparse.ArgumentParser()
parser.add_argument("drafter")
parser.add_argument("--prompts", type=int, default=24)
parser.add_argument("--tokens", type=int, default=192)
parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/cost.json")
arguments = parser.parse_args()

speculator = distill.load(arguments.drafter, tree_nodes=0)
settings = EvalSettings(limit=arguments.prompts, max_new_tokens=arguments.tokens)
began = time.perf_counter()
report = speculator.evaluate(**settings.model_dump())
result = {"report_seconds": time.perf_counter() - began, "batches": []}

prompts = first_turns(speculator.target, load_suite(settings))
for row in report["cost"]["batches"][::2]:
    size = row["batch"]
    chosen, seconds = spread(prompts, max(12, size) // size * size), [0.0, 0.0]
    for start in range(0, len(chosen), size):
        for side, drafter in enumerate((None, speculator.decoder.drafter)):
            decoder = replace(speculator.decoder, drafter=drafter, stop_tokens=set(), batch_size=size)
            began = time.perf_counter()
            decoder.generate(chosen[start : start + size], arguments.tokens, Chance(0, speculator.target.device))
            seconds[side] += time.perf_counter() - began
    result["batches"].append(row | {"speedup_of_whole_replies": seconds[0] / seconds[1]})

keys = "target", "shape", "dtype", "hardware", "versions", "prompts", "max_new_tokens", "accepted_length", "verdict"
write_json(arguments.out, {key: report[key] for key in keys} | result)
