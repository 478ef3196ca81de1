"""What tests need from behind an LLM's public interface: to plant a fault, or to see that a feature ran."""

from types import SimpleNamespace

from ascend_llm.api.llm import engine_of
from ascend_llm.lookahead.budget import Budget

NO_SEQUENCES = SimpleNamespace(host_kv_lengths=())  # the step for replaying a graph without attention


def executor_of(llm):
    return engine_of(llm).executor


def loop_of(llm):
    return engine_of(llm)._loop


def watch_plans(monkeypatch, llm):
    """Returns a list that gets each step's plan."""
    executor, plans = executor_of(llm), []
    submit = executor.submit
    monkeypatch.setattr(executor, "submit", lambda plan: plans.append(plan) or submit(plan))
    return plans


def set_costs(llm, costs):
    """In place of the measured ones."""
    budget = loop_of(llm).budget
    loop_of(llm).budget = Budget(costs, budget._step_size, budget._max_tokens)
