"""Lookahead decoding's host logic: it works on token ids and has no model in it."""
