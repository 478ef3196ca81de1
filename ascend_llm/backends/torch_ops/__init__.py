"""Plain PyTorch for any device: all of the reference backend, and what the Ascend one falls back on."""
