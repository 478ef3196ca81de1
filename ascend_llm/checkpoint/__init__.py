"""Reads a model's files. Nothing here runs code or unpickles from a checkpoint."""
