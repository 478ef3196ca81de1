"""Judges a whole engine from outside, by the tokens and logprobs that it returns."""
