# EAGLE-3 for Qwen3-8B with FP8 weights: the drafter learns the quantised model's own states and choices.
# For a checkpoint that is quantised already, name it in `model` and remove `quantize`. Needs the extra `quantize`.
# Sized for GPUs of 48 GB. Has run only on a shrunken random Qwen3 on a CPU: never on this model, its data or a GPU.
target:
  model: Qwen/Qwen3-8B
  quantize: fp8
  template_args: {enable_thinking: false}
data:
  source: mlabonne/open-perfectblend
  tokens: 200000000
  max_new_tokens: 2048
  validation: 0.002
