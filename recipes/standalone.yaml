# A small base model, distilled to draft for a larger chat model with the same tokenizer.
target:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
sampling:
  temperature: 0.7
data:
  tokens: 100000
  max_new_tokens: 192
drafter:
  init: HuggingFaceTB/SmolLM2-135M
loss:
  name: tv
train:
  steps: 28
  batch_tokens: 1800
  validations: 1
  validation_examples: 16
decoding:
  drafts: sampled
  verification: token
export:
  to: [vllm, sglang, transformers]
