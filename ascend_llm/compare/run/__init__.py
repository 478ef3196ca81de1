"""Runs the tested side and the references on the same tokens, a layer at a time."""
