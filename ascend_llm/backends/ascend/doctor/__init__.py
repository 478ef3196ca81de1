"""What `ascend-llm doctor` looks at."""
