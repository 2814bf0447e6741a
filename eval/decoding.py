"""Tokens per second of our decoder beside transformers' `generate`, in one process and one dtype.

    .venv/bin/python eval/decoding.py PROMPTS.jsonl --drafter runs/quickstart/drafter --name small
    .venv/bin/python eval/decoding.py PROMPTS.jsonl --drafter HuggingFaceTB/SmolLM2-135M-Instruct --name assisted \\
        --target HuggingFaceTB/SmolLM2-1.7B-Instruct --count 8 --tokens 128

The sides take turns on each prompt, after a warm-up. The time is that of the call, with tokenising and the prefill.
"""

import argparse
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

import distill
from distill import hardware
from distill.decoding.loop import Decoder
from distill.drafters.ngram import Ngram
from distill.evaluation.report import versions
from distill.evaluation.suites import load_suite
from distill.files import write_json
from distill.formats.checkpoint import Stored
from distill.settings import EvalSettings

PLAIN = "transformers", "ours, plain"


def sides(arguments: argparse.Namespace, speculator: distill.Speculator) -> dict:
    """Each takes chats and gives the number of new tokens."""
    target, limit = speculator.target, arguments.tokens
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(target.name, dtype=target.dtype).to(target.device),
        target.tokenizer,
    )
    sampling = {"do_sample": True, "temperature": arguments.temperature, "top_k": 0} if arguments.temperature else {}
    tokenizer.padding_side = "left"

    def theirs(chats, **options):
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(**inputs.to(target.device), max_new_tokens=limit, **sampling, **options)
        rows = output[:, inputs["input_ids"].shape[1] :].tolist()
        return sum(next((n for n, t in enumerate(row, 1) if t in target.stop_tokens), len(row)) for row in rows)

    def ours(chats, of):
        return sum(len(done.token_ids) for done in of.generate_batch(chats, limit))

    def free(drafter):
        decoder = Decoder(target, speculator.decoder.sampler, target.stop_tokens, drafter, batch_size=16)
        return distill.Speculator("", target, decoder, drafter and "ngram")

    found = {PLAIN[0]: theirs}
    if arguments.batch == 1:  # transformers speculates on one prompt at a time
        found |= {f"transformers, prompt lookup of {n}": partial(theirs, prompt_lookup_num_tokens=n) for n in (3, 10)}
        if Stored(arguments.drafter).family == "standalone":
            assistant = AutoModelForCausalLM.from_pretrained(arguments.drafter, dtype=target.dtype).to(target.device)
            found["transformers, assisted"] = partial(theirs, assistant_model=assistant)
    shown = {PLAIN[1]: free(None), "ours, n-gram lookup": free(Ngram()), "ours, with the drafter": speculator}
    return found | {name: partial(ours, of=of) for name, of in shown.items()}


def main(arguments: argparse.Namespace) -> None:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    speculator = distill.load(arguments.drafter, arguments.target, arguments.dtype, temperature=arguments.temperature)
    chats = [prompt.messages for prompt in load_suite(EvalSettings(prompts=arguments.prompts, limit=arguments.count))]
    tokens, seconds, calls = defaultdict(int), defaultdict(float), sides(arguments, speculator)
    for call in calls.values():
        call([[{"role": "user", "content": "Name three fruits."}]] * arguments.batch)
    for start in range(0, len(chats), arguments.batch):
        for name, call in calls.items():
            began = time.perf_counter()
            tokens[name] += call(chats[start : start + arguments.batch])
            seconds[name] += time.perf_counter() - began
    speeds = {name: tokens[name] / seconds[name] for name in calls}
    print("|Decoder|Tokens per second|Over transformers|Over our plain decoding|\n|---|---|---|---|")
    for name, speed in speeds.items():
        print(f"|{name}|{speed:.1f}|" + "".join(f"{speed / speeds[other]:.2f}|" for other in PLAIN))
    chosen, target = speculator.fastest(arguments.batch), speculator.target
    about = {
        "target": target.name,
        "shape": chosen.settings.describe() if chosen.drafter else "plain decoding",
        "precision": target.precision,
        "hardware": hardware.describe(target.device),
        **{key: getattr(arguments, key) for key in ("count", "tokens", "batch", "temperature")},
    }
    print(about)
    result = about | {"versions": versions(), "tokens_per_second": speeds, "new_tokens": tokens}
    write_json(Path(__file__).parent / f"results/decoding-{arguments.name}.json", result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--name", required=True, help="of the result file")
    parser.add_argument("--target")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--batch", type=int, default=1)
    main(parser.parse_args())
