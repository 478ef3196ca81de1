"""Calls of the vendor's operators. Each function is told which kernel to use."""
