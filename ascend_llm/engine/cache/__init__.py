"""Which request holds which part of the cache. The tensors themselves belong to the runtime."""
