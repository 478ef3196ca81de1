"""Batch jobs: `ascend-llm generate --input`."""
