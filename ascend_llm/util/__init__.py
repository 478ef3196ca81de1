"""Files, processes, signals and the host: nothing here knows about models."""
