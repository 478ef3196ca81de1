"""Measures a model's speed and memory, and sets them against what the hardware allows."""
