# Fits a published EAGLE-3 drafter to your traffic, or to your fine-tuned model:
#   ./launch.sh fine-tune data.source=prompts.jsonl [target.model=YOUR_QWEN3_8B]
# Sized for one GPU of 80 GB. Has run only on a shrunken random Qwen3, with a drafter in this one's layout, on a CPU:
# never on these two models or a GPU.
target:
  model: Qwen/Qwen3-8B
  template_args: {enable_thinking: false}
data:
  tokens: 5000000
  max_new_tokens: 1024
drafter:
  init: AngelSlim/Qwen3-8B_eagle3
train:
  epochs: 2
