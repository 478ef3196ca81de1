"""Finds, loads and runs a trained drafter beside its target."""
