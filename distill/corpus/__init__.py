"""The corpus: prompts in, the target's own replies on disk, training batches out."""
