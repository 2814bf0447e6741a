# EAGLE-3 for a mixture of experts whose 470 GB of weights are spread over the GPUs of one machine.
# Sized for eight GPUs of 80 GB and 2.5 TB of disk. Has run only on a shrunken random Qwen3-MoE on a CPU: never on this
# model, its data or a GPU.
target:
  model: Qwen/Qwen3-235B-A22B-Instruct-2507
data:
  source: mlabonne/open-perfectblend
  tokens: 100000000
  max_new_tokens: 2048
  validation: 0.002
  states: stored  # so large a target is run once for each token, and training does not load its layers
