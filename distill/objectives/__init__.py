"""Training objectives, and the one fused head-and-loss that computes them."""
