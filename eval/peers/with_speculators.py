"""speculators' side of the benchmarks. Runs in its own environment: `python with_speculators.py TASK JOB`.

Its `Trainer` needs a GPU, so the loop is written out here around its own model, loss, packing and optimisers.
"""

import time
from argparse import Namespace
from collections import Counter
from itertools import count
from pathlib import Path

import torch
from side import measure, serve
from speculators.model import SpeculatorModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig
from speculators.train.data import CollateFn
from speculators.train.distributed_batch_sampler import MultipackDistributedBatchSamplerV2
from speculators.train.optimizers import build_optimizers
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution, get_target_vocab_size

WITHOUT_GPU = {"draft_attn_impl": "sdpa", "loss_implementation": "eager"}
WARMUP = 0.01  # its default share of a linear schedule


class Training:
    def __init__(self, job: Namespace, examples: list[dict]) -> None:
        torch.manual_seed(0)
        self.device, self.dtype = torch.device(job.device), getattr(torch, job.dtype)
        flat = {"speculator_type": job.family, "verifier_name_or_path": job.target, "target_layer_ids": job.taps}
        flat |= {"mask_token_id": job.mask_token} | (WITHOUT_GPU if job.device == "cpu" else {}) | job.options
        self.arguments = arguments = Namespace(**TrainConfig.from_flat(flat).flatten())
        size, d2t, t2d = get_target_vocab_size(None, job.target), None, None
        if arguments.draft_vocab_size:
            said = Counter(token for x in examples for token in x["tokens"][x["trained"]].tolist())
            d2t, t2d = build_vocab_mappings_from_distribution(said, arguments.draft_vocab_size, size)
        kind = SpeculatorModel.registry[job.family]
        self.model = model = build_draft_model(arguments, kind, t2d, d2t, arguments.draft_vocab_size or size)
        model.verifier_norm = torch.nn.Identity()  # our final states have been through it
        for head in (model.lm_head, model.verifier_lm_head):
            if not head.weight.requires_grad:
                head.to(self.dtype)  # or autocast would convert it in every call
        model.to(self.device).train()
        if arguments.gradient_checkpointing:
            model.gradient_checkpointing_enable()
        self.optimizers = build_optimizers(model, arguments)
        self.options = kind.get_trainer_kwargs(**vars(arguments))[0]
        shift = shift_batch if job.family == "eagle3" else None
        self.collate = CollateFn(arguments.total_seq_len, model.hidden_size, len(job.taps), self.dtype, shift)

    def batch(self, examples: list[dict]) -> dict:
        items = [
            {
                "hidden_states": x["taps"].flatten(1),
                "input_ids": x["tokens"],
                "verifier_last_hidden_states": x["final"],
                "loss_mask": x["trained"],
                "lengths": torch.tensor([len(x["tokens"])]),
                "position_ids": torch.arange(len(x["tokens"])),
            }
            for x in examples
        ]
        return {key: x.to(self.device) for key, x in self.collate(items).items() if torch.is_tensor(x)}

    def step(self, batch: dict) -> float:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            _, loss, _ = self.model(**batch, **self.options)
        self.model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self.optimizers:
            optimizer.step()
        return loss.item()


def steps(job: Namespace) -> dict:
    groups = torch.load(job.batches)
    training = Training(job, [x for group in groups for x in group])
    return measure(training.step, [training.batch(group) for group in groups], training.model, job)


def race(job: Namespace) -> list[dict]:
    """Saves a drafter at each of `job.minutes`. Only the steps are on the clock: its workers would load the data."""
    examples = [x for path in sorted(Path(job.examples).glob("*.pt")) for x in torch.load(path, mmap=True)]
    training, lengths = Training(job, examples), [len(x["tokens"]) for x in examples]
    packs = MultipackDistributedBatchSamplerV2(training.arguments.total_seq_len, lengths, 1, 0)
    seconds, tokens, saved = 0.0, 0, []
    for epoch in count():
        packs.set_epoch(epoch)
        for indices in packs:
            batch, done = training.batch([examples[i] for i in indices]), seconds / 60 / job.minutes[-1]
            for group in (group for optimizer in training.optimizers for group in optimizer.param_groups):
                group["lr"] = group.setdefault("peak", group["lr"]) * min(done / WARMUP, (1 - done) / (1 - WARMUP))
            began = time.process_time()
            loss = training.step(batch)
            seconds, tokens = seconds + time.process_time() - began, tokens + int(batch["loss_mask"].sum())
            print(f"{seconds:.1f} s, {tokens:,} tokens, loss {loss:.3f}", flush=True)
            if seconds >= 60 * job.minutes[len(saved)]:
                folder = Path(job.output, f"{job.minutes[len(saved)]:g}")
                training.model.save_pretrained(folder)
                saved.append({"seconds": seconds, "tokens": tokens, "drafter": folder.name})
                if len(saved) == len(job.minutes):
                    return saved


if __name__ == "__main__":
    serve(steps, race)
