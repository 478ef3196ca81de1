from ascend_llm.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
