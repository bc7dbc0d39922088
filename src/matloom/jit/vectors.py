"""Rearranging lanes."""

from collections.abc import Callable, Sequence

from matloom.jit.values import Value


def join(parts: Sequence[Value]) -> Value:
    """Equal vectors, a power of two of them, end to end."""
    if len(parts) == 1:
        return parts[0]
    left, right = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return left.shuffle(range(2 * left.type.lanes), right)


def split(vector: Value, lanes: int) -> list[Value]:
    return [vector.shuffle(range(first, first + lanes)) for first in range(0, vector.type.lanes, lanes)]


def interleave(parts: Sequence[Value]) -> Value:
    """Lane 0 of each part, then lane 1 of each, and so on."""
    lanes = parts[0].type.lanes
    return join(parts).shuffle(part * lanes + lane for lane in range(lanes) for part in range(len(parts)))


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined into a scalar, by halves."""
    while vector.type.lanes > 1:
        vector = combine(*split(vector, vector.type.lanes // 2))
    return vector.lane(0) if vector.type.lanes else vector


def _zip_halves(a: Value, b: Value, group: int, span: int) -> tuple[Value, Value]:
    """Within each `span` lanes, alternate `group`s of a and b: from their low halves, and from their high."""
    lanes = a.type.lanes
    low = [
        side + base + first + lane
        for base in range(0, lanes, span)
        for first in range(0, span // 2, group)
        for side in (0, lanes)
        for lane in range(group)
    ]
    return a.shuffle(low, b), a.shuffle((pick + span // 2 for pick in low), b)


def _zip_rounds(rows: Sequence[Value], group: int, span: int) -> list[Value]:
    result, half = list(rows), len(rows) // 2
    for _ in range(half.bit_length()):
        result = [row for i in range(half) for row in _zip_halves(result[i], result[i + half], group, span)]
    return result


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors: first within 128-bit parts, where shuffles are cheap, then across."""
    lanes = len(rows)
    part = min(lanes, 128 // rows[0].type.bits)
    inner = [
        row for first in range(0, lanes, part) for row in _zip_rounds(rows[first : first + part], 1, part)
    ]
    outer = [_zip_rounds(inner[lane::part], part, lanes) for lane in range(part)]
    return [outer[lane][index] for index in range(lanes // part) for lane in range(part)]


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane i is all lanes of vector i combined. Their number is a power of two, and at most the lanes."""
    count, result = len(vectors), list(vectors)
    span = min(result[0].type.lanes, max(count, 128 // result[0].type.bits))
    while len(result) > 1:
        half = len(result) // 2
        result = [combine(*_zip_halves(result[i], result[i + half], 1, span)) for i in range(half)]
    total = result[0]
    while total.type.lanes > count:
        total = combine(*split(total, total.type.lanes // 2))
    return total
