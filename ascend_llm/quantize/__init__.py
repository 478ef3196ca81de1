"""Writes a quantised checkpoint from a float one, and measures what that cost."""

from ascend_llm.quantize.api import quantize
from ascend_llm.quantize.report import Report

__all__ = ["Report", "quantize"]
