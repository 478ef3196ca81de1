"""Trained drafters: a small model, an MTP head or an EAGLE-3 head. Each has a stored and a loaded form."""
