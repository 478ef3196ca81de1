"""Reads the register tiles' machine code. A tile that keeps its sums on the stack is right, at a third of the
speed, which neither a test of values nor an emulator shows."""

import re

from tests.toolchain.builds import run

TILE = re.compile(r"::(\w+_tile<.*?>)\(.*>:\n((?:.+\n)+)")
PRODUCT = re.compile(r"vfmadd|vpdpbusd|vdpbf16ps|vpmaddwd|fmla|sdot|sadalp")
# An int4 tile sums each block in integers. Its float totals change once a block, and may wait on the stack.
INT4_PRODUCT = re.compile(r"vpdpbusd|vpmaddubsw|[su]dot|[su]mlal|[su]mull|\tmla")
VECTOR_ON_THE_STACK = re.compile(r"%[yz]mm.*\(%r[sb]p\)|\(%r[sb]p\).*%[yz]mm|\tq\d+.*\[sp")


def tiles_that_spill(objdump, path):
    tiles = TILE.findall(run(objdump, "--disassemble", "--demangle", "--no-show-raw-insn", path))
    assert tiles
    spilling = []
    for name, code in tiles:
        lines = code.splitlines()
        product = INT4_PRODUCT if "int4" in name else PRODUCT
        products = [number for number, line in enumerate(lines) if product.search(line)]
        on_the_stack = list(filter(VECTOR_ON_THE_STACK.search, lines[products[0] : products[-1]]))
        if 2 * len(on_the_stack) > len(products):
            spilling.append(name)
    return spilling
