"""`distill plan` against measured peaks, and a run at ten times the corpus.

python eval/footprint.py                 # all cases, about 20 minutes on two cores
python eval/footprint.py quickstart      # one case; the others keep their results
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "eval/results/footprint.json"
DISTILL = sys.executable, "-m", "distill"
# Real batches, short budgets: two shards reach the peak of generation, and a few steps that of training.
SHORT = "train.steps=20 train.validations=1 eval.limit=16 eval.max_new_tokens=32"
PLANNED = {
    "quickstart": "quickstart",
    "360M, short": f"quickstart target.model=HuggingFaceTB/SmolLM2-360M-Instruct data.tokens=45000 {SHORT}",
}
TENFOLD = "quickstart data.batch_size=64 train.epochs=1 train.batch_tokens=1024 eval.limit=2 eval.max_new_tokens=8"
STAGE_AFTER = {"Corpus:": "train", "Saved the best drafter": "evaluate"}


def size(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def measure(arguments, kept=None):
    """Peak resident memory as the kernel counts it. By stage, and for the disk, it is sampled five times a second."""
    with tempfile.TemporaryDirectory() as scratch:
        output, log = Path(kept or scratch, "run"), Path(scratch, "log")
        with log.open("w") as file:
            child = subprocess.Popen([*DISTILL, "run", *arguments, f"output={output}"], stdout=file, stderr=file)
        process, disk, memory, seconds, before = psutil.Process(child.pid), 0, {}, {}, time.monotonic()
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            said, now = log.read_text(), time.monotonic()
            stage = ["generate", *(stage for sign, stage in STAGE_AFTER.items() if sign in said)][-1]
            memory[stage] = max(memory.get(stage, 0), process.memory_info().rss)
            seconds[stage], before = seconds.get(stage, 0) + now - before, now
            disk = max(disk, size(output))
            time.sleep(0.2)
        _, status, usage = ended
        if status:
            sys.exit(log.read_text())
        return {
            "reply_tokens": int(log.read_text().split("Corpus: ")[1].split()[0].replace(",", "")),
            "memory": memory,
            "peak_memory": usage.ru_maxrss * 1024,
            "peak_disk": max(disk, size(output)),
            "seconds": {stage: round(spent) for stage, spent in seconds.items()},
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime),
        }


def planned(arguments):
    plan = json.loads(subprocess.check_output([*DISTILL, "plan", *arguments, "output=runs/unused", "--json"]))
    (ROOT / "runs").mkdir(exist_ok=True)
    measured = measure(arguments, tempfile.mkdtemp(prefix="footprint-", dir=ROOT / "runs"))
    error = {key: round(plan[key] / measured[key] - 1, 3) for key in ("peak_memory", "peak_disk")}
    return {"recipe": " ".join(arguments), "plan": plan, "measured": measured, "error": error}


def tenfold():
    """On a small random target, so that the corpus is large beside everything else."""
    sys.path.insert(0, str(ROOT / "tests"))
    import tiny

    with tempfile.TemporaryDirectory() as target:
        tiny.model(hidden_size=128, head_dim=32, spread=0.05).save_pretrained(target)
        tiny.tokenizer().save_pretrained(target)
        arguments = [*TENFOLD.split(), f"target.model={target}"]
        small, large = (measure([*arguments, f"data.tokens={tokens}"]) for tokens in (50_000, 500_000))
    ratio = {key: round(large[key] / small[key], 2) for key in small if isinstance(small[key], int)}
    return {"recipe": TENFOLD, "small": small, "large": large, "ratio": ratio}


if __name__ == "__main__":
    for case in sys.argv[1:] or [*PLANNED, "tenfold"]:
        result = tenfold() if case == "tenfold" else planned(PLANNED[case].split())
        print(case, json.dumps(result), flush=True)
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(results | {case: result}, indent=2) + "\n")
