"""Runs in a peer's environment: `python peer.py PEER TARGET OUT`.

For each case, the peer builds a drafter as its trainer does, saves it, and runs its own training pass on `TOKENS`.
`OUT/case/expected.pt` holds the anchors [A], and their logits [A, depth, Vd] and confidences [A, depth].
"""

import json
import sys
from argparse import Namespace
from pathlib import Path

import torch

TOKENS = torch.randint(258, (1, 40), generator=torch.Generator().manual_seed(0))
KEPT = torch.arange(258) % 3 == 1
DEPTH = 4
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 5000.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 900.0}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 0.5}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
HEADS = {"markov_rank": 8, "enable_confidence_head": True}
CASES = {
    "speculators": {  # the trainer's arguments beyond its defaults
        "eagle3": {},
        "eagle3-window-reduced": {"sliding_window": 7, "reduced": True},
        "eagle3-qwen3-fc-norm": {"draft_arch": "qwen3", "fc_norm": True, "norm_before_fc": False},
        "eagle3-plain-own-embedding": {
            **dict.fromkeys(["norm_before_residual", "norm_before_fc", "norm_output"], False),
            **{"embed_requires_grad": True, "target_layer_ids": [1, 3, 6, 7], "full_attention_indices": [0]},
        },
        "dflash": {},
        "dflash-mixed-reduced": {"sliding_window": 7, "full_attention_indices": [1, 3], "reduced": True},
        "dflash-bidirectional": {"sliding_window": 7, "sliding_window_non_causal": True},
        "dspark": {},
        "dspark-idle-anchor": {"sample_from_anchor": False, "confidence_head_with_markov": False, "reduced": True},
    },
    "specforge": {  # keys of the drafter's config
        "eagle3": {},
        "eagle3-taps-llama3": {
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]},
            "rope_parameters": LLAMA3,
        },
        "eagle3-narrow-yarn": {"hidden_size": 16, "target_hidden_size": 32, "fc_norm": True, "rope_parameters": YARN},
        "dflash": {},
        "dflash-mixed-yarn-bias": SLIDING | {"rope_parameters": YARN, "attention_bias": True},
        "dspark": {"dflash_config": HEADS | {"confidence_head_with_markov": True}},
        "dspark-plain-confidence": {"dflash_config": HEADS},
        "dspark-no-heads": {},
    },
}


def disturb(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.copy_(0.2 * torch.randn_like(parameter) + (parameter.ndim == 1))


def outputs(module):
    seen = []
    module.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    return seen


def unrolled(steps):
    """[1, N - 1, Vd] for each depth, whose row `t` belongs to the anchor at `t + 1`."""
    count = TOKENS.shape[1] - DEPTH
    return {"anchors": torch.arange(count) + 1, "logits": torch.stack(steps, 2)[0, :count]}


def speculators(family, options, target, states, folder):
    from speculators.losses import resolve_loss_config
    from speculators.model import SpeculatorModel
    from speculators.models.dspark import core
    from speculators.train.cli import build_draft_model
    from speculators.train.config import TrainConfig

    flat = {"speculator_type": family, "verifier_name_or_path": target.name_or_path, "mask_token_id": 257}
    arguments = Namespace(**TrainConfig.from_flat(flat | {"draft_attn_impl": "sdpa"} | options).flatten())
    ids = KEPT.nonzero()[:, 0]
    maps = (KEPT, ids - torch.arange(len(ids)), len(ids)) if options.get("reduced") else (None, None, 258)
    model = build_draft_model(arguments, SpeculatorModel.registry[family], *maps).eval()
    disturb(model)
    model.save_pretrained(folder, max_shard_size="40KB" if options else "1GB")
    taps, logits = torch.cat([states[j] for j in model.target_layer_ids], -1), outputs(model.lm_head)
    if family == "eagle3":
        model(taps[:, :-1], TOKENS[:, 1:], torch.zeros_like(TOKENS[:, 1:]), ttt_steps=DEPTH)
        return unrolled(logits)
    count, expected = TOKENS.shape[1] - model.block_size, {}

    def record(biased, _targets, confidence, *_rest, **_options):  # where DSpark's forward pass hands over its results
        expected.update(logits=biased, confidence=confidence)
        return None, None

    core.compute_metrics = record
    losses = resolve_loss_config("kl_div", "eager")
    model(taps, TOKENS, torch.ones_like(TOKENS), states[-1], torch.zeros_like(TOKENS), None, losses, max_anchors=count)
    idle = not model.config.sample_from_anchor
    expected = {
        key: x[0].unflatten(0, (count, -1))[1:, idle:] for key, x in (expected or {"logits": logits[0]}).items()
    }
    return expected | {"anchors": torch.arange(1, count)}


def specforge(family, options, target, states, folder):
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.algorithms.model_providers import resolve_eagle_capture_layers
    from specforge.export.to_hf import export_to_hf
    from specforge.export.to_sglang import export_to_sglang
    from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig
    from specforge.modeling.draft.dflash import extract_context_feature

    config = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 1024}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0} | options
    if family == "eagle3":
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 86}
    else:
        config |= {"architectures": [{"dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}[family]]}
        config |= {"num_hidden_layers": 2, "block_size": DEPTH, "num_target_layers": 8}
        config["dflash_config"] = {"mask_token_id": 257, "target_layer_ids": [1, 5]} | config.get("dflash_config", {})
    given, saved = folder.with_suffix(".json"), folder.with_suffix(".pt")
    given.write_text(json.dumps(config))
    model = AutoDraftModel.from_config(AutoDraftModelConfig.from_file(given)).eval()
    disturb(model)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())  # as its exports are
    state = {"strategy": family, "draft_state_dict": model.state_dict()}

    if family != "eagle3":
        torch.save(state, saved)
        export_to_hf(str(saved), given, folder)
        trainer = OnlineDFlashModel(model, target.lm_head, target.model.embed_tokens, 257, DEPTH, "sdpa")
        taps = extract_context_feature(states, model.target_layer_ids)
        anchors, _, hidden = trainer._forward_draft_blocks(TOKENS, taps, torch.ones_like(TOKENS))
        anchors, hidden = anchors[0, 1:-DEPTH], hidden[0].unflatten(0, (-1, DEPTH))[1:-DEPTH, family == "dflash" :]
        previous = TOKENS[0, anchors[:, None] + torch.arange(DEPTH)]
        logits = model.apply_logits_head(target.lm_head(hidden), prev_token_ids=previous, hidden_states=hidden)
        confidence = model.predict_confidence(hidden, prev_token_ids=previous)
        return {"anchors": anchors, "logits": logits, "confidence": confidence}

    model.t2d.copy_(KEPT)
    model.d2t.copy_(KEPT.nonzero()[:, 0] - torch.arange(86))
    torch.save(state, saved)
    narrow = config["hidden_size"] < 32
    (export_to_hf if narrow else export_to_sglang)(str(saved), given, folder)
    if not narrow:
        model.load_embedding(target.name_or_path)
    layers = resolve_eagle_capture_layers(
        Namespace(model=Namespace(aux_hidden_state_layer_ids=None)), config, target.config
    )
    g = model.project_hidden_states(extract_context_feature(states, layers)[:, :-1])
    # The unrolling loop of its trainer, which cannot be imported without triton.
    length, cache, logits = g.shape[1], [[], []], []
    mask = model.prepare_decoder_attention_mask(torch.ones(1, length, dtype=torch.bool), g, 1, length, 0)
    for d in range(DEPTH):
        embedded = model.embed_input_ids(TOKENS.roll(-1 - d, 1)[:, :-1])
        g = model.backbone(embedded, g, cache, mask, torch.arange(length)[None])
        logits.append(model.compute_logits(g))
    return unrolled(logits)


if __name__ == "__main__":
    from transformers import AutoModelForCausalLM

    peer, name, out = sys.argv[1:]
    torch.set_grad_enabled(False)
    target = AutoModelForCausalLM.from_pretrained(name)
    states = target(TOKENS, output_hidden_states=True).hidden_states
    for case, options in CASES[peer].items():
        torch.manual_seed(0)
        expected = globals()[peer](case.split("-")[0], options, target, states, Path(out, case))
        torch.save(expected, Path(out, case, "expected.pt"))
