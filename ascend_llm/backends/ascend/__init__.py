"""The Ascend backend, and the only code that imports torch_npu.

`environment`, `kernels`, `check.self_check` and `doctor` import neither it nor torch, so they work on a host
where those imports fail.
"""
