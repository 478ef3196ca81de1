"""Runs `ascend-llm serve` on loopback, for the cases that check it."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import BenchmarkError


class Served(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    def metrics(self) -> dict[str, float]:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}/metrics") as response:
            lines = response.read().decode().splitlines()
        pairs = (line.rpartition(" ") for line in lines if not line.startswith("#"))
        return {name.removeprefix("ascend_llm_"): float(value) for name, _, value in pairs}


@contextlib.contextmanager
def serve(model: str, *options: object) -> Iterator[Served]:
    command = [sys.executable, "-m", "ascend_llm", "serve", model, "--port", "0", *map(str, options)]
    environment = {name: value for name, value in os.environ.items() if name != "ASCEND_LLM_API_KEY"}
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(command, stderr=file, env=environment) as process,
    ):
        log = Path(file.name)
        try:
            while not (found := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise BenchmarkError(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield Served(process, int(found[1]), log)
        finally:
            process.terminate()
