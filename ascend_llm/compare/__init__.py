"""Finds the first operator whose numbers are wrong, and tells faults from rounding."""

from ascend_llm.compare.api import compare, trace
from ascend_llm.compare.engines.api import compare_engine, compare_server
from ascend_llm.compare.recorded.api import compare_dump, compare_module
from ascend_llm.compare.report.report import Report

__all__ = ["Report", "compare", "compare_dump", "compare_engine", "compare_module", "compare_server", "trace"]
