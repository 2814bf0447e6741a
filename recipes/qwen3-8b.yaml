# EAGLE-3 for Qwen3-8B, without thinking. Shape, taps, rates and batch sizes follow from the target.
# Sized for GPUs of 80 GB. Has run only on a shrunken random Qwen3 on a CPU: never on this model, its data or a GPU.
target:
  model: Qwen/Qwen3-8B
  template_args: {enable_thinking: false}  # a drafter suits the mode that it was trained for
data:
  source: mlabonne/open-perfectblend
  tokens: 200000000
  max_new_tokens: 2048
  validation: 0.002
