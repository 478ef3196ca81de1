"""Taps on disk."""
