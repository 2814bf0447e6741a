# The quickstart's target on a larger budget, for chains of 7.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  temperature: 0.7
data:
  tokens: 500000
  max_new_tokens: 192
drafter:
  vocabulary: 16384
train:
  epochs: 3.5
  depth: 3  # deeper rows cost as much as the first, and are seldom reached
  validations: 4
  validation_examples: 24
decoding:
  draft_tokens: 7
  drafts: sampled
eval:
  limit: 24
