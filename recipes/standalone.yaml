# SmolLM2-135M, distilled to draft for SmolLM2-360M.
target:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
sampling:
  temperature: 0.7
data:
  tokens: 100000
  max_new_tokens: 192
drafter:
  init: HuggingFaceTB/SmolLM2-135M-Instruct
train:
  epochs: 1
  validations: 2
  validation_examples: 32
export:
  to: [vllm, sglang, transformers]
