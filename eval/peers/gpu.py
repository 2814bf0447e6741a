"""On one GPU, with a random target shaped like Qwen3-8B: a training step, its memory, and the cost of a round.

    .venv/bin/python eval/peers/gpu.py [--peers]
    .venv/bin/python eval/peers/gpu.py --rehearse        # the same code on a tiny model, on any machine

It needs no network, unless `--peers` has still to install speculators and SpecForge. The plain version is our drafter
with whole logits, autograd and torch's optimisers. Only `ours, shortlist` has less than the whole vocabulary.
"""

import argparse
import statistics
from functools import cache

import common
import steps
import torch
from side import clock

from distill.corpus.states import OnlineStates
from distill.corpus.store import Example
from distill.decoding.loop import Decoder
from distill.drafters import family_class
from distill.sampling import Chance, Sampler
from distill.settings import DecodingSettings, DrafterSettings
from distill.target.loading import Target
from distill.training.vocabulary import draw_sample

QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12_288, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN3_8B |= {"num_hidden_layers": 36}
TINY = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"num_hidden_layers": 4, "head_dim": 16, "vocab_size": 4096}
DRAFTS = 7


def example(length: int, vocabulary: int) -> Example:
    """Random tokens, of which the first quarter is a prompt."""
    return Example(torch.randint(vocabulary, (length,)), torch.arange(length) >= length // 4)


def training(shape: dict, tokens: int, arguments: argparse.Namespace) -> dict:
    work = arguments.work / f"gpu-{shape['hidden_size']}"
    target, results = common.random_target(work / "target", **shape), {}
    for family, anchors in (("eagle3", 0), ("dspark", tokens // 16)):
        case = steps.Case(family, wide=True, tokens=tokens, steps=2 if arguments.rehearse else 11, anchors=anchors)
        pairs = ([example(tokens // 2, len(target.head)) for _ in range(2)] for _ in range(case.steps))
        groups = [[common.with_random_states(x, target) for x in pair] for pair in pairs]
        rows = {name: row for name, row in steps.sides(case, target, 2).items() if arguments.peers or row[0] == "ours"}
        rows["plain PyTorch"] = "ours", {"options": {}, "task": "plain_steps"}
        results[family] = steps.compare(case, target, (1, 2, 3), groups, rows, work / family)
    return results


def rounds(shape: dict, prompt: int, count: int) -> dict:
    """Seconds of a plain step and of a round with a block of drafts, at batch 1, without the prefill."""
    target = Target(common.random_model(**shape), common.tiny.tokenizer(), "random")
    text, kind, settings = example(prompt, len(target.head)), family_class("dspark"), DrafterSettings(start="random")
    source, mass = OnlineStates(target, kind.choose_taps(target, settings)), torch.ones(len(target.head))
    sample = cache(lambda: draw_sample([text], source, mass.to(target.device)))
    drafter = kind.create(target, settings, DRAFTS, sample)
    drafter.feature_scale = None  # a saved drafter has it folded into its weights
    drafter.freeze(target.dtype)

    def seconds(decoder: Decoder) -> float:
        """The difference between a long reply and a short one, which both pay for the prefill and for CUDA graphs."""
        laps = []
        for limit in (count, 3 * count):
            began = clock(target.device.type)
            (reply,) = decoder.generate([text.tokens.tolist()], limit, Chance(0, target.device))
            laps.append((clock(target.device.type) - began, len(reply.accepted)))
        return (laps[1][0] - laps[0][0]) / (laps[1][1] - laps[0][1])

    decoders = {
        name: Decoder(target, Sampler(0.7), set(), proposer, DecodingSettings(draft_tokens=DRAFTS))
        for name, proposer in (("plain_step", None), ("round", drafter))
    }
    found = {name: statistics.median([seconds(decoder) for _ in range(4)][1:]) for name, decoder in decoders.items()}
    return found | {"drafts": DRAFTS, "round_in_plain_steps": found["round"] / found["plain_step"]}


def main(arguments: argparse.Namespace) -> None:
    shape, tokens = (TINY, 256) if arguments.rehearse else (QWEN3_8B, 4096)
    result = {"shape": shape, "training": training(shape, tokens, arguments)}
    result["decoding"] = rounds(shape, tokens // 4, tokens // 32)
    print(result["decoding"])
    common.report(
        arguments.work / "rehearsal.json" if arguments.rehearse else arguments.results / "peers-gpu.json", result
    )


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--peers", action="store_true", help="also run speculators and SpecForge")
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size; the result stays in --work")
    given = parser.parse_args()
    if not (given.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU. To try the script without one, add --rehearse.")
    main(given)
