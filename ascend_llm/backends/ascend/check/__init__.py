"""The self-check, which tries each kernel on the device before a model relies on it."""
