"""The Ascend backend, and the only code that imports torch_npu.

`environment`, `forms`, `self_check` and `diagnosis` import neither it nor torch, so they work on a host
where those imports fail.
"""
