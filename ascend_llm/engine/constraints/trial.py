"""A script that compiles the grammar on its standard input, and dies if that takes too much.

A long chain of references overflows llguidance's stack, and some long grammars take it minutes. Neither can
be caught or stopped inside a process.
"""

import resource
import sys
import threading

CPU_SECONDS = 2
STACK_BYTES = 2 << 20  # a quarter of what the engine's threads usually have


def compile_grammar() -> None:
    from llguidance import LLMatcher, LLTokenizer

    LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode(), log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=compile_grammar).start()
