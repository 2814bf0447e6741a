"""Twenty SIGKILLs at random moments of a run, under each strategy: does it end in the same bits?

python eval/resume.py                      # a tiny random target, about five minutes
python eval/resume.py quickstart data.tokens=4000 data.batch_size=8 train.steps=12 train.save_steps=1 eval.limit=2
"""

import json
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
KILLS = {"generation": 7, "training": 9, "export": 4}
GROUPS = {"one process": {}} | {config: {"config": config, "size": 2} for config in ("ddp", "fsdp2", "zero3")}
TINY = """quickstart target.dtype=float32 data.tokens=3000 data.max_new_tokens=16 data.batch_size=4 train.steps=40
    train.batch_tokens=64 train.save_steps=2 train.validation_examples=4 eval.limit=2 eval.max_new_tokens=8"""


def main():
    import tiny
    from kills import compare

    with tempfile.TemporaryDirectory() as scratch:
        arguments = sys.argv[1:] or [*TINY.split(), f"target.model={scratch}/target"]
        tiny.model().save_pretrained(f"{scratch}/target")
        tiny.tokenizer().save_pretrained(f"{scratch}/target")
        results = {"recipe": sys.argv[1:] or ["a tiny random Llama", *TINY.split()]}
        for seed, (name, where) in enumerate(GROUPS.items()):
            results[name] = compare(arguments, Path(scratch, name), KILLS, seed, **where)
            print(name, results[name], flush=True)
    (ROOT / "eval/results/resume.json").write_text(json.dumps(results, indent=2) + "\n")
    sys.exit(not all(all(results[name]["identical"].values()) for name in GROUPS))


if __name__ == "__main__":
    main()
