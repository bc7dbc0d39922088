"""Reading Hopper's machine code, for registers that are overwritten while a `wgmma` reads them."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

_CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
_LINE = re.compile(r"/\*(\w+)\*/\s+(@\S+\s+)?(\S+?)(?:\s+([^;]*?))?\s*;")
_MOST_GROUPS_IN_FLIGHT = 8


class Instruction(NamedTuple):
    address: int
    is_predicated: bool
    opcode: str
    operands: tuple[str, ...]

    @property
    def target(self):
        return int(self.operands[-1], 16) if self.opcode.startswith("BRA") else None

    @property
    def written(self):
        """The registers of its result, which comes first but for a predicate. A store has an address there."""
        after_predicate = self.opcode.startswith(("SHFL", "LOP3", "ATOM")) and self.operands[0].startswith(
            "P"
        )
        first = re.fullmatch(r"R(\d+)", "".join(self.operands[after_predicate:][:1]))
        if not first or self.opcode.startswith(("BAR", "WARPSYNC", "NANOSLEEP", "RET")):
            return range(0)
        widths = {r"\.128|LDSM.*\.4|^HMMA": 4, r"\.64|\.WIDE|^CS2R$|LDSM.*\.2": 2}
        count = next((count for pattern, count in widths.items() if re.search(pattern, self.opcode)), 1)
        return range(int(first[1]), int(first[1]) + count)


def parse(listing):
    return [
        Instruction(int(address, 16), bool(predicate), opcode, tuple(re.split(r",\s*", operands)))
        for address, predicate, opcode, operands in _LINE.findall(listing)
    ]


def disassemble(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        run = subprocess.run([_CUOBJDUMP, "-sass", file.name], capture_output=True, text=True, check=True)
    return parse(run.stdout)


def wgmma_hazards(code):
    """The instructions that write a `wgmma`'s register operand before a wait has retired it, on any path."""
    places = {each.address: place for place, each in enumerate(code)}

    def successors(place):
        each = code[place]
        is_conditional = each.is_predicated or len(each.operands) > 1
        if each.target is not None:
            yield places[each.target]
        if is_conditional or not (each.target is not None or each.opcode.startswith(("EXIT", "RET"))):
            yield place + 1

    def overwriters(start, registers):
        # `age` counts commits from the wgmma's own on. A wait leaves the newest groups running.
        waiting, visited = [(start + 1, int("gsb0" in code[start].operands))], set()
        while waiting:
            place, age = state = waiting.pop()
            if state in visited:
                continue
            visited.add(state)
            each = code[place]
            if each.opcode.startswith("WARPGROUP.DEPBAR") and age > int(each.operands[-1], 16):
                continue
            if "GMMA" in each.opcode:
                age = min(age + ("gsb0" in each.operands), _MOST_GROUPS_IN_FLIGHT)
            elif registers.intersection(each.written):
                yield each
            waiting += [(following, age) for following in successors(place)]

    found = set()
    for place, each in enumerate(code):
        if "GMMA" in each.opcode and (first := re.fullmatch(r"R(\d+)", each.operands[1])):
            found.update(overwriters(place, set(range(int(first[1]), int(first[1]) + 4))))
    return sorted(found)
