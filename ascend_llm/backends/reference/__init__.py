from ascend_llm.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
