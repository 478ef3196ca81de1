"""Finds the first operator whose numbers are wrong, and tells faults from rounding."""

from ascend_llm.compare.api import compare, trace
from ascend_llm.compare.report.report import Report

__all__ = ["Report", "compare", "trace"]
