"""What a Python program calls: `LLM`, its bare forward pass, and planning a deployment."""
