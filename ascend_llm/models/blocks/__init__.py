"""The blocks that layers are made of. Each declares its weights, its cache and its taps."""
