# EAGLE-3 for Llama-3.1-8B-Instruct, which is gated: accept its licence and set HF_TOKEN.
# Sized for GPUs of 80 GB. Has run only on a shrunken random Llama on a CPU: never on this model, its data or a GPU.
target:
  model: meta-llama/Llama-3.1-8B-Instruct
data:
  source: mlabonne/open-perfectblend
  tokens: 200000000
  max_new_tokens: 2048
  validation: 0.002
