"""An unmodified transformers model: its hidden states, its head, and a cache that can be rewound."""
