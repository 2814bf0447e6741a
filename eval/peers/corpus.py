"""Speed and disk of a corpus with hidden states, beside transformers' `generate` and a forward pass.

    .venv/bin/python eval/peers/corpus.py [CASE ...]

Both sides answer the same bundled prompts, in one dtype, on one thread and by CPU time, and write three taps and
the final state of every token to disk.
"""

import argparse
import random
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import common
import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from distill.files import bundled, read_json, write_text
from distill.pipeline import Run, opened
from distill.recipe import load_recipe
from distill.training.memory import kept_pages


@dataclass(frozen=True)
class Case:
    target: str
    prompts: int
    tokens: int  # of a reply, at most


BATCHES = 32, 128  # of transformers, whose prompts are sorted by length; the faster counts
CASES = {
    "small": Case(common.TARGET, 16, 64),
    "large": Case(common.TARGET, 128, 128),
    "gpt2": Case("openai-community/gpt2", 64, 96),
}


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@kept_pages()
@torch.inference_mode()
def theirs(run: Run, prompts: list[list[int]], limit: int, batch: int, folder: Path) -> dict:
    target, stops = run.target, run.target.stop_tokens
    model = AutoModelForCausalLM.from_pretrained(target.name, dtype=target.dtype)
    sampling = {"do_sample": True, "temperature": run.sampler.temperature, "top_k": 0, "pad_token_id": min(stops)}

    def generate(some: list[list[int]], limit: int) -> list[list[int]]:
        rows = [torch.tensor(prompt) for prompt in some]
        ids, mask = (pad_sequence(x, True, padding_side="left") for x in (rows, list(map(torch.ones_like, rows))))
        rows = model.generate(ids, attention_mask=mask, max_new_tokens=limit, **sampling)[:, ids.shape[1] :].tolist()
        return [row[: next((n for n, token in enumerate(row, 1) if token in stops), limit)] for row in rows]

    generate(prompts[:2], 2)
    torch.manual_seed(0)
    began = time.process_time()
    replies = [reply for at in range(0, len(prompts), batch) for reply in generate(prompts[at : at + batch], limit)]
    generating, tensors = time.process_time() - began, {}
    texts = sorted((torch.tensor(prompt + reply) for prompt, reply in zip(prompts, replies, strict=True)), key=len)
    for at in range(0, len(texts), 8):  # like lengths together, and without the head
        padded = pad_sequence(texts[at : at + 8], batch_first=True)
        states = model.base_model(padded, output_hidden_states=True, use_cache=False).hidden_states
        for row, text in enumerate(texts[at : at + 8]):
            tensors[str(at + row)] = torch.stack([states[j][row, : len(text)] for j in (*run.taps, -1)], 1).bfloat16()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "states.safetensors")
    seconds = time.process_time() - began
    return {
        "batch": batch,
        "tokens_per_second": sum(map(len, replies)) / seconds,
        "share_generating": generating / seconds,
        "bytes_per_token": size(folder) / sum(map(len, texts)),
    }


def speed(case: Case, work: Path) -> dict:
    shutil.rmtree(work / "ours", ignore_errors=True)
    seeds = (bundled("data") / "seed-prompts.jsonl").read_text(encoding="utf-8").splitlines()
    write_text(work / "prompts.jsonl", "\n".join(random.Random(0).sample(seeds, case.prompts)))
    overrides = [f"data.source={work / 'prompts.jsonl'}", f"data.max_new_tokens={case.tokens}", "data.tokens=null"]
    overrides += [f"data.corpus={work / 'ours/corpus'}", f"output={work / 'ours'}"]
    with opened(load_recipe(common.recipe(work, case.target, 1), overrides)) as run:
        assert run.target.tier == "batched"  # loads and checks the target, which neither side is timed for
        began = time.process_time()
        examples, _ = run.generate()
        seconds = time.process_time() - began
    ours = {"tokens_per_second": sum(int(x.trained.sum()) for x in examples) / seconds}
    ours["bytes_per_token"] = sum(map(size, (work / "ours/corpus").glob("states*"))) / sum(map(len, examples))
    prompts = sorted((x.prompt for x in examples), key=lambda prompt: (len(prompt), prompt))
    batches = {min(batch, len(prompts)) for batch in BATCHES}
    tried = [theirs(run, prompts, case.tokens, batch, work / "transformers") for batch in batches]
    peer = max(tried, key=lambda found: found["tokens_per_second"])
    return asdict(case) | {"prompt_tokens": sum(map(len, prompts)), "ours": ours, "transformers": peer}


def main(arguments: argparse.Namespace) -> None:
    path = arguments.results / "peers-corpus.json"
    results = read_json(path)["cases"] if path.exists() else {}
    for name in arguments.cases or CASES:
        work = arguments.work / f"corpus-{name}"
        results[name] = speed(CASES[name], work)
        print(name, results[name])
        common.report(path, {"cases": results})


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; default: all")
    main(parser.parse_args())
