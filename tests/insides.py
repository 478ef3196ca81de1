"""What tests need from behind an LLM's public interface: to plant a fault, or to see that a feature ran."""

from ascend_llm.api.llm import engine_of


def executor_of(llm):
    return engine_of(llm).executor


def loop_of(llm):
    return engine_of(llm)._loop
