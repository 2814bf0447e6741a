"""Peak memory and time for reading a source of 10 MB, 100 MB and 1 GB, as JSON Lines, a JSON array, CSV and Parquet.

    python eval/large_source.py [--megabytes 10 100 1000] [--formats jsonl json csv parquet]

Each file is read in a new process as a run reads it: every row checked, hashed and shuffled, and 1,000 prompts drawn.
Times are CPU seconds. Results go to eval/results/large-source.json.
"""

import argparse
import csv
import json
import multiprocessing
import platform
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

ROW_BYTES = 2000


def write(path, megabytes):
    rng = random.Random(0)
    rows = (
        {"prompt": rng.randbytes(ROW_BYTES // 8).hex(), "completion": rng.randbytes(ROW_BYTES * 3 // 8).hex()}
        for _ in range(megabytes * 10**6 // ROW_BYTES)
    )
    if path.suffix == ".parquet":
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(path, pyarrow.schema({"prompt": "string", "completion": "string"})) as file:
            while group := list(islice(rows, 50_000)):
                file.write_table(pyarrow.Table.from_pylist(group))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "completion"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":  # on a single line
            file.writelines("[,"[bool(number)] + json.dumps(row) for number, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def read(path):
    from distill.corpus.prompts import PromptSource
    from distill.settings import DataSettings

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3  # Linux counts in kB

    before, began = peak(), time.process_time()
    prompts = PromptSource(DataSettings(source=str(path))).prompts
    assert len({prompts[number].place + str(prompts[number].messages) for number in range(1000)}) == 1000
    return {
        "rows": len(prompts),
        "added_peak_mb": round(peak() - before, 1),
        "seconds": round(time.process_time() - began, 1),
    }


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--formats", nargs="+", default=["jsonl", "json", "csv", "parquet"])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/large-source.json")
    options, results = parser.parse_args(), []
    multiprocessing.set_forkserver_preload(["distill.corpus.prompts"])
    for kind in options.formats:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                apart(write, path := Path(folder, f"source.{kind}"), megabytes)
                results.append({"format": kind, "megabytes": round(path.stat().st_size / 1e6)} | apart(read, path))
            print(results[-1], flush=True)
    options.out.write_text(json.dumps({"machine": platform.machine(), "sources": results}, indent=2) + "\n")
