# A drafter for a small chat model, from no data, in under 15 minutes on two CPU cores.
# The budgets are in minutes, so a faster machine gets a better drafter in the same time.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  temperature: 0.7
data:
  minutes: 6.5
  max_new_tokens: 192
train:
  minutes: 5.25
  validations: 3
  validation_examples: 32
decoding:
  drafts: sampled  # accepts more than argmax; of the engines, vLLM can draft so
eval:
  limit: 24
