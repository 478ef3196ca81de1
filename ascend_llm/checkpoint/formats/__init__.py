"""One file for each way that checkpoints store their weights."""
