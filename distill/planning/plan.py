"""Memory, disk and time of a recipe. H is the target's width, V its vocabulary, and `b` the bytes of a number."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch

from distill import hardware
from distill.corpus.generate import fitting_rows
from distill.corpus.prompts import PromptSource
from distill.decoding import tuning
from distill.decoding.loop import PREFILL_TOKENS
from distill.decoding.timing import WARM_TURNS
from distill.drafters.block import ROWS_PER_TOKEN
from distill.drafters.copying import LEXICON_ROWS
from distill.evaluation.cost import LONGER_CHAINS, REPLAYED_REPLIES, TIMED_PROMPTS, TIMED_TURNS
from distill.evaluation.report import TUNED_PROMPTS
from distill.evaluation.suites import load_suite, some
from distill.objectives.fused import CHUNK_LOGITS, MIN_CHUNK_ROWS
from distill.planning.job import SAMPLED_PROMPTS, USUAL_REPLY, Job, Outline, existing, mean_when_cut
from distill.planning.timing import Pace
from distill.recipe import Recipe
from distill.target.chat import Chat
from distill.target.model import attention_shape
from distill.target.pretrained import load_tokenizer
from distill.training.course import Course
from distill.training.loop import DEFAULT_EPOCHS, MICRO_TOKENS, default_batch, default_shortlist
from distill.training.vocabulary import SAMPLE_ROWS

RUNTIME = {"cpu": 700e6, "cuda": 1000e6}  # bytes that the libraries and their workspaces take
SLACK = {"cpu": 1.5, "cuda": 1.2}  # an allocator holds this much more than the short-lived tensors in it
OCCUPANCY = 0.8  # of a decoding batch, whose replies end at different times
EFFICIENCY = 0.5  # share of a training step that goes into multiplying large matrices
USUAL_ACCEPTED = 1.5  # tokens a round, of a drafter and of n-gram lookup together
SHARDED = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3, "fsdp2": 3}  # of the moments, the gradient and the weights


class Plan:
    def __init__(self, recipe: Recipe, devices: int | None, strategy: str) -> None:
        self.recipe, self.strategy, self.device, data = recipe, strategy, hardware.device(), recipe.data
        self.dtype = hardware.compute_dtype(recipe.target.dtype, self.device)
        self.suite, self.b = load_suite(recipe.eval), self.dtype.itemsize
        target = self.target = Outline.of(recipe.target)
        chat = Chat.of(load_tokenizer(recipe.target), recipe.target)
        course = Course(recipe.drafter, recipe.train, recipe.loss, recipe.decoding, recipe.seed)
        job = self.job = Job(recipe, course, target, chat, PromptSource(data))
        self.asked = job.mean_prompt([prompt.conversation for prompt in some(self.suite, SAMPLED_PROMPTS)])
        self.verified = 1 + (recipe.decoding.tree_nodes or recipe.decoding.draft_tokens)  # tokens of a row in a round
        self.devices = devices or max(1, torch.cuda.device_count())
        self.processes = target.processes(self.devices, self.device)
        self.weights = target.bytes(self.device) * self.processes / self.devices  # on each device
        _, kv_heads, d = attention_shape(target.config)
        self.cached = 2 * target.layers * kv_heads * d * self.b * self.processes / self.devices  # bytes of a token
        longest = len(chat.prompt([{"role": "user", "content": job.source.longest}]))
        self.slots = min(data.max_length, longest + job.source.turns * data.max_new_tokens)
        self.rows = data.batch_size or fitting_rows(int(self.slots * self.cached), int(self.weights), self.device)
        self.columns = min(
            target.config.vocab_size, default_shortlist(recipe.loss, target.config.vocab_size) or math.inf
        )
        # Of the drafter's layers for each token: a block drafter samples its anchors, and a language model has none.
        self.passes = 1 if course.family.writes else ROWS_PER_TOKEN if course.family.one_pass else course.depth

    def figures(self) -> dict[str, Any]:
        job, rows = self.job, max(1, round(OCCUPANCY * self.rows))
        pace = Pace.of(self.target, self.device, self.dtype, rows, int(job.prompt + 0.6 * job.reply))
        reading = pace.token * (job.prompt + job.reply) / job.reply
        writing = pace.step / rows * (1 + 0.15 * job.source.self_written) + pace.token * job.prompt / job.reply
        per_second = self.processes / (reading if job.given else writing)
        tokens = job.tokens(job.reply, per_second)
        batch = self.recipe.train.batch_tokens or default_batch(int(tokens))
        memory, disk = self.memory(tokens, batch), job.disk(tokens, job.reply)
        return {
            "target": self.recipe.target.model,
            "target_weights": self.target.size,
            "drafter_weights": job.trained,
            "hardware": hardware.describe(self.device),
            "devices": self.devices,
            "processes": self.processes,
            "strategy": self.strategy,
            "reply_tokens": round(tokens),
            "memory": memory,
            "peak_memory": max(memory.values()),
            "memory_available": hardware.memory(self.device) // (self.devices if self.device.type == "cpu" else 1),
            "disk": disk,
            "peak_disk": sum(disk.values()),
            "disk_available": shutil.disk_usage(existing(Path(self.recipe.data.corpus or self.recipe.output))).free,
            "seconds": {"generate": round(tokens / per_second)} | self.seconds(pace, tokens, batch, reading),
        }

    def memory(self, tokens: float, batch: int) -> dict[str, int]:
        """Bytes on each device, by stage."""
        job, target, recipe, b, kind = self.job, self.target, self.recipe, self.b, self.device.type
        h, v, length = target.width, target.config.vocab_size, job.prompt + job.reply
        state = (job.taps + 1) * h  # numbers for each token
        rows = min(self.rows, math.ceil(tokens / job.reply))
        packed = target.table * b * (kind == "cpu")  # a CPU keeps the head a second time, in its own layout
        whole = self.weights + packed
        # The first shard is one batch and the others two. Its states stay in memory until it is written.
        shard = job.stores * max(rows, min(2 * rows, tokens / job.reply - rows)) * length * state * b
        passing = rows * v * (b + 8) + PREFILL_TOKENS * 16 * h * b
        generate = whole + rows * self.slots * self.cached + shard + SLACK[kind] * passing

        held = (target.tables * b + packed if job.stores and not recipe.train.on_policy else whole) + 4 * job.frozen
        sample = min(SAMPLE_ROWS, tokens) * (state * (b + 12) + 8 * h)
        fitting = sample + 20 * LEXICON_ROWS * h + 12 * (job.taps * h) ** 2
        start = 4 * job.trained + SLACK[kind] * fitting * bool(job.taps)
        parts = [4 if job.muon else 8, 4, 4]
        sharded = SHARDED[self.strategy]
        # The sharded weights are gathered for each pass, and its gradient is whole until it is summed.
        per_weight = sum(parts[:sharded]) / self.processes + sum(parts[sharded:]) + 4 * max(0, sharded - 1) + b
        micro = min(recipe.train.micro_tokens or MICRO_TOKENS[kind], batch * length / job.reply / self.processes)
        activations = max(micro, length) * (self.passes * job.layers * 30 * job.width * b + 3 * state * b)
        logits = 30 * min(max(CHUNK_LOGITS[kind], MIN_CHUNK_ROWS * v), micro * self.passes * v)
        steps = job.trained * (per_weight + 8 * (kind == "cpu")) + SLACK[kind] * (activations + logits)

        replies, context = min(recipe.eval.batch_size, len(self.suite)), self.asked + recipe.eval.max_new_tokens
        decoding = replies * (2 * context * self.cached + 12 * self.verified * v)  # two decoders are timed in turns
        evaluate = whole + (job.trained + job.frozen) * (4 + b) + SLACK[kind] * (decoding + passing)
        stages = {"generate": generate, "train": held + max(start, steps), "evaluate": evaluate}
        return {stage: round(size + RUNTIME[kind]) for stage, size in stages.items()}

    def seconds(self, pace: Pace, tokens: float, batch: int, reading: float) -> dict[str, int]:
        """`reading` is the time that the target takes to give the states of one reply token."""
        job, train = self.job, self.recipe.train
        products = 3 * self.passes * job.trained + (2 * self.passes + 1) * self.columns * job.width
        token = products * pace.product / EFFICIENCY / self.processes + (not job.stores) * reading / self.processes
        step = batch * token + job.muon * 12 * job.trained * job.width * pace.product
        steps = train.steps if train.steps is not None else (train.epochs or DEFAULT_EPOCHS) * tokens / batch
        passes, seen = self.measuring()
        with_head = pace.token * (1 + self.target.table / self.target.active)
        return {
            "train": round(60 * train.minutes if train.minutes else steps * step),
            "evaluate": round(passes * pace.single + seen * with_head),
        }

    def measuring(self) -> tuple[float, float]:
        """The first process's passes of the target for the report, and the tokens in all of them."""
        settings, asked = self.recipe.eval, self.asked
        replies = sum(1 + len(prompt.later_turns) for prompt in self.suite)
        length = mean_when_cut(USUAL_REPLY, settings.max_new_tokens)
        batch, rounds, halfway = min(settings.batch_size, replies), length / USUAL_ACCEPTED, asked + length / 2
        turns = WARM_TURNS + min(TIMED_TURNS, 3 + settings.max_new_tokens // 8)
        chains = self.recipe.decoding.draft_tokens + LONGER_CHAINS
        work = [  # rows, how many of them at once, the tokens that each begins with, and its rounds
            (2 * replies / self.processes, batch, asked, rounds),  # with the drafter, and with n-gram lookup
            (2 * tuning.PROMPTS, tuning.PROMPTS, tuning.PROMPT_TOKENS, tuning.REPLY_TOKENS / USUAL_ACCEPTED),
            (len(tuning.CHAINS + tuning.TREES), 1, tuning.PROMPT_TOKENS + tuning.REPLY_TOKENS, tuning.TIMED_ROUNDS),
            (min(replies, max(TUNED_PROMPTS, replies / 4)), batch, asked, rounds),  # in the fastest shape
            (min(replies, REPLAYED_REPLIES), 1, asked + length, 0),
            (TIMED_PROMPTS * (3 + chains), 1, halfway, turns),
            (4 * batch, batch / 2, halfway, turns),  # plain and drafted, in batches of 2, 4, …
        ]
        passes = sum(math.ceil(rows / at_once) * (1 + count) for rows, at_once, _, count in work)
        return passes, sum(rows * (start + count * self.verified) for rows, _, start, count in work)
