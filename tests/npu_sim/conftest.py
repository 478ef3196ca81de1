"""These tests need the simulator: `scripts/npu-sim -m pytest tests/npu_sim`."""

from . import is_active

collect_ignore_glob = [] if is_active() else ["*"]
