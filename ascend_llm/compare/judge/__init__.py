"""Measures errors, and tells faults from rounding."""
