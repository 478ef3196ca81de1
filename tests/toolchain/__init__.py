"""Builds the extension again: with sanitizers, for other CPUs, with a poorer compiler, and as a package."""
