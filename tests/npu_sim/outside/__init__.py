"""Runs vllm-ascend's own layers on the simulated NPU, and compares their results with float64.

We wrote both the backend and the simulator, so the two can share a misreading of an operator. vllm-ascend
runs on real cards, so a refusal or a wrong value here points at the simulator. `scripts/check-vllm-ascend`
is the command. None of vllm-ascend's code is in this repository.
"""
