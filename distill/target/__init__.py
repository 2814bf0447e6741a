"""An unmodified transformers model: its hidden states, its head, and a cache that can be rewound."""

import logging

# Where torchao is installed, transformers imports it, and it reports every CUDA kernel that this machine lacks.
for noisy in ("torchao", "torch.utils._pytree"):
    logging.getLogger(noisy).setLevel(logging.ERROR)
