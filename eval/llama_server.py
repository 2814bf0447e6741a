"""A drafter's accepted length in a real llama-server beside our decoder's, and what it does to the speed there.

    tests/llama.sh && .venv/bin/python eval/llama_server.py runs/quickstart/drafter

Greedy, on the bundled suite. Fails if the two lengths differ by more than 3%.
"""

import argparse
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import distill
from distill import hardware
from distill.evaluation.endpoint import Endpoint
from distill.evaluation.live import measure
from distill.evaluation.suites import load_suite
from distill.files import write_json
from distill.formats.export import export
from distill.settings import EvalSettings, ExportSettings

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import llama

KEPT = ("accepted_length", "accepted_length_ci", "acceptance_by_depth", "accepted", "rounds", "tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drafter")
    parser.add_argument("--limit", type=int, default=24, help="prompts")
    parser.add_argument("--max-new-tokens", type=int, default=192)
    parser.add_argument("--gguf", nargs="+", default=["f16", "q8_0"], help="precisions, of target and drafter alike")
    parser.add_argument("--no-speed", action="store_true", help="for a busy machine: skip plain decoding")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/llama-server.json")
    arguments = parser.parse_args()

    speculator = distill.load(arguments.drafter, dtype="float32", temperature=0, tree_nodes=0, confidence=0)
    target, decoder, limit = speculator.target, replace(speculator.decoder, batch_size=16), arguments.max_new_tokens
    prompts, depth = load_suite(EvalSettings(limit=arguments.limit)), decoder.settings.draft_tokens
    ours = measure(decoder, target, prompts, limit, 0)
    results = {"target": target.name, "prompts": len(prompts), "max_new_tokens": limit, "draft_tokens": depth}
    results |= {"hardware": hardware.describe(torch.device("cpu")), "ours": {key: ours[key] for key in KEPT}}

    def served(*words: str) -> dict:
        with llama.serving(*words, threads=torch.get_num_threads(), context=2048) as server:
            return Endpoint(server.url).measure(target, prompts, decoder.sampler, limit, 0, depth)

    for precision in arguments.gguf:
        with TemporaryDirectory() as folder:
            command = export(arguments.drafter, "llama.cpp", Path(folder), target, ExportSettings(gguf=precision))
            theirs = served(*shlex.split(command)[1:])
            row = {key: theirs[key] for key in KEPT}
            row["over_ours"] = theirs["accepted_length"] / ours["accepted_length"] - 1
            if not arguments.no_speed:
                plain, speed = served("-m", f"{folder}/target.gguf", "--metrics"), "tokens_per_second"
                row |= {speed: theirs[speed], f"plain_{speed}": plain[speed], "speedup": theirs[speed] / plain[speed]}
        results[precision] = row
        write_json(arguments.out, results)
        print(precision, row)
    if any(abs(results[precision]["over_ours"]) > 0.03 for precision in arguments.gguf):
        sys.exit("The server's accepted length is more than 3% from ours.")


if __name__ == "__main__":
    main()
