"""A checkpoint's tokenizer and chat format."""
