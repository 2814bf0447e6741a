"""Peak memory of `distill train` on examples of 8k, 16k and 32k tokens, all of them trained on, for a tiny target.

python eval/long_context.py                 # about five minutes on one core
python eval/long_context.py 256 512 1024    # other lengths; prints, and leaves the results alone

Each run is a process of its own: it computes the states, fits the start, validates and takes one step. Memory is
linear in the length if `bytes_per_added_token` stays level; with a full mask it would double from one to the next.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
LENGTHS = [8192, 16_384, 32_768]
FAMILIES = ["eagle3", "dspark"]
SHAPE = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
KEYS = """target.dtype=float32 data.replies=given data.validation=0.5 train.steps=1 train.validations=1
    train.batch_tokens=1 train.depth=3 decoding.draft_tokens=3 drafter.vocabulary=full export.to=[]"""


def peak_bytes(folder, family, length):
    """Of the resident memory. One example is trained on and one validated."""
    draw, data = random.Random(length), folder / f"{length}.jsonl"
    data.write_text("".join(json.dumps({"input_ids": draw.choices(range(2, 258), k=length)}) + "\n" for _ in range(2)))
    keys = {"target.model": folder / "target", "data.source": data, "data.max_length": length}
    keys |= {"drafter.family": family, "output": (out := folder / f"{family}-{length}")}
    command = [sys.executable, "-m", "distill", "train", folder / "recipe.yaml", *KEYS.split()]
    _, status, usage = os.wait4(subprocess.Popen([*command, *(f"{key}={x}" for key, x in keys.items())]).pid, 0)
    if status or json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["tokens"] < length - 2:
        sys.exit(f"{family} did not train on {length} tokens.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def make_target(folder):
    import tiny

    tiny.model(max_position_embeddings=LENGTHS[-1], **SHAPE).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


def main():
    lengths = list(map(int, sys.argv[1:])) or LENGTHS
    results = {"target": {"architecture": "llama", "num_hidden_layers": 4} | SHAPE, "device": "cpu", "lengths": lengths}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as scratch:
        make_target(Path(scratch, "target"))
        Path(scratch, "recipe.yaml").write_text("seed: 0\n")
        for family in FAMILIES:
            peaks = [peak_bytes(Path(scratch), family, length) for length in lengths]
            added = [(b - a) // (m - n) for (n, a), (m, b) in pairwise(zip(lengths, peaks, strict=True))]
            results[family] = {"peak_megabytes": [peak // 10**6 for peak in peaks], "bytes_per_added_token": added}
            print(family, results[family], flush=True)
    if lengths is LENGTHS:
        (ROOT / "eval/results/long-context.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
