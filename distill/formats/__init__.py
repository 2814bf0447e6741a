"""Checkpoint layouts. A drafter is stored the way engines read it, with our own notes under the key `distill`."""
