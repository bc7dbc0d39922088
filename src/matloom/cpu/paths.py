"""The ways to multiply strided matrices, each with a rough cost in cycles. The cheapest is taken."""

from collections.abc import Iterator
from dataclasses import replace

from matloom.cpu import host
from matloom.cpu.kernels import arithmetic as arithmetics
from matloom.cpu.kernels.access import LINE
from matloom.cpu.kernels.arithmetic import Arithmetic
from matloom.cpu.kernels.convert import Element
from matloom.cpu.kernels.crossed import MOST_COLUMNS, CrossedTiling, TwoWords, emit_crossed
from matloom.cpu.kernels.dots import Dots, emit_dots
from matloom.cpu.kernels.outer import emit_outer
from matloom.cpu.kernels.packing import Packing, Strides, emit_packer
from matloom.cpu.kernels.readers import Words, in_place, is_ready
from matloom.cpu.kernels.tiles import Tiling, Walk, emit_tiles
from matloom.cpu.product import Matrix, Product
from matloom.cpu.schedule import (
    OVERRUN,
    Cycles,
    Kernel,
    Path,
    ceil_divide,
    even_block,
    odd_lines,
    round_up,
    sums_go_to_out,
)
from matloom.cpu.targets import Target

CHUNK = 256  # Words summed in registers before they join the total: longer runs lose accuracy.
ROW_BLOCK = 48  # Whole tiles, and whole vectors of rows, on every target.

_LATENCY = 4.5  # Cycles from one multiply-add to the next that needs its result.
_SKINNY_ROWS = 32
_WIDE = 64
_CALL_CYCLES = 60
_TILE_CYCLES = 25
_PARTIAL_STORE_CYCLES = 12

T: dict[str, int] = {}


def tile_shape(target: Target, rows: int) -> tuple[int, int]:
    """Rows and vectors: three quarters of the registers hold sums, or with few rows, enough to hide latency."""
    if rows <= 2:
        return rows, 8 // rows
    return 6, target.registers // 8


def _chain(matrix: Matrix, loop: Element) -> tuple[Element, ...]:
    return (matrix.element,) if matrix.element == loop else (matrix.element, loop)


def _cached_bytes() -> int:
    """An operand up to this size may well be in a cache, from where prefetching gains nothing."""
    return min(host.caches().l3 // 2, 4 << 20)


def _crowding(stride: int) -> int:
    """How many times smaller the caches seem to lines this far apart, which all fall into a few of their sets."""
    return max(1, min(stride & -stride, 4096) // 256)


def fetch_cycles(size: int) -> float:
    """To read so many bytes from the nearest cache that holds them."""
    caches = host.caches()
    return size / (
        64 if size <= caches.l1 else 32 if size <= caches.l2 // 2 else 16 if size <= caches.l3 // 2 else 5
    )


def tile_cycles(rows: int, steps: int, vectors: int, shape: tuple[int, int], widening: float = 0) -> float:
    """To multiply `rows` by `vectors` in tiles of `shape`, if `widening` a vector takes so many operations."""
    strips = ceil_divide(rows, shape[0])
    height, cycles = rows / strips, 0.0
    for width in (shape[1], 2, 1) if shape[0] <= 2 else (shape[1], 1):
        tiles, vectors = divmod(vectors, width)
        cycles += tiles * (
            steps * max(_LATENCY, (height + widening) * width / 2) + _TILE_CYCLES + height * width
        )
    return strips * (cycles + _TILE_CYCLES)


def packer(
    target: Target,
    matrix: Matrix,
    count: int,
    depth: int,
    loop: Element,
    arithmetic: Arithmetic,
    *,
    is_right: bool,
    padding: int = 1,
    is_loose: bool = False,
) -> tuple[Kernel, float]:
    """The packer for `count` rows of a matrix whose columns are the depth, and its cycles."""
    size, lanes = matrix.element.size, target.lanes(arithmetic.word)
    if size in (matrix.row, matrix.column) and min(count, depth) > 1:
        along_depth, adjacent = matrix.column == size, True
    else:
        along_depth = count == 1 or (depth > 1 and abs(matrix.column) <= abs(matrix.row))
        adjacent = (matrix.column if along_depth else matrix.row) == size or count == depth == 1
    is_loose &= adjacent and (not along_depth or arithmetic.run == padding == 1)
    spec = Packing(_chain(matrix, loop), arithmetic, is_right, along_depth, adjacent, padding, is_loose)
    words = ceil_divide(depth, arithmetic.run)
    lines, length = (count, words) if along_depth else (words, count)
    is_transposed = along_depth == is_right
    whole = (lines - lines % lanes if is_transposed else lines) * ((length + is_loose * (lanes - 1)) // lanes)
    ragged = (round_up(lines, lanes) if is_transposed else lines) * ceil_divide(length, lanes) - whole
    cycles = (
        (whole + ragged) * (4.5 if is_transposed else 2)
        + 8 * ragged
        + 4 * lines
        + (0 if adjacent else 1.2 * count * depth)
    )
    kernel = Kernel(emit_packer, (spec,), Strides(matrix.row, matrix.column))
    return kernel, cycles + _CALL_CYCLES + fetch_cycles(count * depth * size)


def with_left(path: Path, target: Target, product: Product) -> Path:
    """Add how the left operand is read: where it lies if it can be, or else packed."""
    left, arithmetic, words = product.left, path.arithmetic, ceil_divide(path.block[1], path.arithmetic.run)
    size, passes, tiling = left.element.size, product.columns / path.tile[1], path.multiply.spec[0]
    padding = tiling.reader.words if isinstance(tiling, Tiling) else 1
    if (
        is_ready(_chain(left, product.loop), arithmetic.left)
        and product.depth % (arithmetic.run * padding) == 0
    ):
        unpacked = path._replace(
            cycles=path.cycles._replace(left=fetch_cycles(product.rows * product.depth * size))
        )
        # Rows a multiple of 2 KiB apart compete for a few places in the cache, which hurts once they are reused.
        if (left.column == size or product.depth == 1) and (
            left.row % 2048 or product.rows <= 4 or passes <= 8
        ):
            return unpacked
        is_plain = isinstance(tiling, Tiling) and arithmetic.run == padding == 1 and not tiling.streams
        fits = product.rows * product.depth * size * _crowding(left.column) <= host.caches().l2 // 2
        if (
            is_plain
            and left.row == size
            and left.column
            and passes <= (16 if fits else 6 / _crowding(left.column))
        ):
            walk = Walk(*path.multiply.settings)._replace(left_step=left.column)
            unpacked = unpacked._replace(
                cycles=path.cycles._replace(left=unpacked.cycles.left * (1.5 if fits else 3))
            )
            return unpacked._replace(
                multiply=Kernel(emit_tiles, (replace(tiling, is_left_transposed=True),), walk)
            )
    kernel, cycles = packer(
        target,
        left,
        product.rows,
        product.depth,
        product.loop,
        arithmetic,
        is_right=False,
        padding=padding,
        is_loose=True,
    )
    row_bytes = odd_lines(round_up(words, max(OVERRUN, padding)) * arithmetic.word.size)
    return path._replace(pack_left=kernel, left_row_bytes=row_bytes, cycles=path.cycles._replace(left=cycles))


def packed_path(
    target: Target,
    product: Product,
    arithmetic: Arithmetic,
    pack_right: Kernel,
    pack_cycles: float,
    depth: int,
) -> Path:
    """A block of the right operand is packed into half of the second-level cache, and every row passes it."""
    lanes, words = target.lanes(arithmetic.word), ceil_divide(depth, arithmetic.run)
    shape = tile_shape(target, product.rows)
    width = shape[1] * lanes
    columns = min(host.caches().l2, 1 << 20) // 2 // (words * arithmetic.word.size)
    tiling = Tiling(arithmetic, Words(arithmetic.word), *shape)
    walk = Walk(0, 0, odd_lines(round_up(words, 2 * OVERRUN) * LINE), LINE, 0, span=1 << 40, chunk=depth)
    cycles = tile_cycles(
        product.rows, ceil_divide(product.depth, arithmetic.run), ceil_divide(product.columns, lanes), shape
    )
    block = (ROW_BLOCK, depth, min(columns, 1024))
    multiply = Kernel(emit_tiles, (tiling,), walk)
    return Path(
        "blocked",
        arithmetic,
        multiply,
        (shape[0], width),
        block,
        Cycles(cycles, 0, pack_cycles),
        pack_right=pack_right,
    )


def depth_block(depth: int, arithmetic: Arithmetic) -> int:
    return even_block(depth, CHUNK * arithmetic.run, OVERRUN * arithmetic.run)


def _blocked(target: Target, product: Product, arithmetic: Arithmetic) -> Path:
    right = packer(
        target,
        product.right.transposed,
        product.columns,
        product.depth,
        product.loop,
        arithmetic,
        is_right=True,
        is_loose=True,
    )
    return packed_path(target, product, arithmetic, *right, depth_block(product.depth, arithmetic))


def _crossed(target: Target, product: Product) -> Path:
    """The blocked path with half of the multiplies."""
    pairs, transposed = arithmetics.PAIRS, product.right.transposed
    right = packer(
        target, transposed, product.columns, product.depth, product.loop, pairs, is_right=True, padding=2
    )
    path = packed_path(target, product, pairs, *right, depth_block(product.depth, pairs))
    tiling = CrossedTiling(pairs, TwoWords(pairs.word), 4, 2)
    walk = Walk(*path.multiply.settings)._replace(step_stride=tiling.reader.step_bytes)
    return path._replace(
        multiply=Kernel(emit_crossed, (tiling,), walk),
        tile=(tiling.rows, path.tile[1]),
        block=(2 * ROW_BLOCK, path.block[1], min(path.block[2], MOST_COLUMNS)),
        cycles=path.cycles._replace(
            multiply=0.8 * path.cycles.multiply
            + 40 * product.rows * ceil_divide(product.depth, path.block[1])
        ),
    )


def _unpacked(target: Target, product: Product) -> Path | None:
    """Tiles read the right operand's rows where they lie: it is small, or too few rows use it to repay packing."""
    right, arithmetic = product.right, arithmetics.plain(product.loop)
    lanes, size = target.lanes(arithmetic.word), right.element.size
    reader, shape = in_place(_chain(right, product.loop), arithmetic), tile_shape(target, product.rows)
    width, vectors = shape[1] * lanes, ceil_divide(product.columns, lanes)
    widening = 0 if isinstance(reader, Words) else 1.5 if size > 1 else 3
    cycles = tile_cycles(product.rows, product.depth, vectors, shape, widening) * (
        2 if product.loop.size < 4 and not product.loop.is_float else 1
    )
    if product.columns < lanes:
        cycles *= 1.5
    total_bytes = product.depth * product.columns * size
    walk = Walk(
        0, 0, reader.width * size, right.row, 0, span=1 << 40, chunk=depth_block(product.depth, arithmetic)
    )
    crowding, streams = _crowding(right.row), None
    is_narrow = vectors <= shape[1] and abs(right.row) <= 4 * LINE
    if total_bytes * crowding <= host.caches().l2 // 4 or is_narrow:
        if total_bytes > host.caches().l1:
            cycles *= 1.03
        name, block = "small", (ROW_BLOCK, walk.chunk, 1024)
    elif product.rows <= _SKINNY_ROWS:
        # A few of its rows at a time, from end to end, is the order in which memory is fastest.
        depth = 8 if product.rows <= 2 and crowding >= 8 else 16 if product.rows <= 2 or crowding >= 4 else 32
        is_short = product.columns * size <= 2048
        is_far = total_bytes > (host.caches().l2 if is_short or product.rows > 2 else _cached_bytes())
        streams = "rows" if is_far else None
        walk = walk._replace(
            span=width if product.rows > shape[0] else walk.span,
            chunk=depth,
            ahead=depth * right.row if is_short else 4 * LINE,
            pace=right.row,
        )
        name, block = (
            "skinny",
            (_SKINNY_ROWS + 4, depth, host.caches().l2 // 4 // (product.rows * arithmetic.word.size)),
        )
        cycles = tile_cycles(product.rows, depth, vectors, shape, widening) * product.depth / depth * 1.15
    else:
        return None
    fetch = fetch_cycles(total_bytes)
    multiply = Kernel(emit_tiles, (Tiling(arithmetic, reader, *shape, streams),), walk)
    return Path(
        name,
        arithmetic,
        multiply,
        (shape[0], width),
        block,
        Cycles(max(cycles - fetch / 2, cycles / 2), 0, fetch),
    )


def _outer(target: Target, product: Product) -> Path:
    arithmetic = arithmetics.plain(product.loop)
    lanes = target.lanes(arithmetic.word)
    multiply = Kernel(
        emit_outer, (arithmetic, _chain(product.right, product.loop)), Walk(0, 0, 0, 0, 0, 0, 1)
    )
    cycles = Cycles(product.rows * (2 * product.columns / lanes + 8), 0, 0)
    return Path("small", arithmetic, multiply, (1, lanes), (ROW_BLOCK // 3, 1, 2048), cycles)


def _dots(target: Target, product: Product, arithmetic: Arithmetic) -> Path:
    if arithmetic.biased:
        arithmetic = arithmetics.PAIRS
    lanes, right = target.lanes(arithmetic.word), product.right
    rows, columns, run = min(6, target.registers // 5), min(4, lanes), lanes * arithmetic.run
    if product.rows == 1:
        rows, columns = 1, min(8 if product.columns > 4 else 4, lanes)
    strips = ceil_divide(product.rows, rows)
    height, chain = product.rows / strips, _chain(right, product.loop)
    widening = 0 if is_ready(chain, arithmetic.right) else 1.5
    step = max(_LATENCY / (2 if product.rows * columns <= 4 else 1), (height + widening) * columns / 2 * 1.1)
    cycles = (
        strips
        * ceil_divide(product.columns, columns)
        * (
            ceil_divide(product.depth, run) * step
            + 20
            + columns * (3 * height + 6 * (product.depth % run > 0))
        )
    )
    # The columns of a tile stay in the first-level cache while every row passes, and the rows in the second.
    chunk = min(128 * run, host.caches().l1 // 2 // (4 * right.element.size) // LINE * LINE)
    block_rows = min(product.rows, ROW_BLOCK)
    depth = even_block(
        product.depth, max(chunk, host.caches().l2 // 2 // (block_rows * arithmetic.left.size)), LINE
    )
    chunk = even_block(depth, chunk, LINE)
    is_far = product.items * product.depth * product.columns * right.element.size > _cached_bytes()
    ahead = chunk * right.element.size * is_far
    walk = Walk(
        0,
        0,
        right.column,
        0,
        0,
        0,
        chunk,
        ahead,
        pace=ceil_divide(LINE * right.element.size, ceil_divide(block_rows, rows)) * is_far,
    )
    fetch = fetch_cycles(product.depth * product.columns * right.element.size)
    multiply = Kernel(emit_dots, (Dots(arithmetic, chain, rows, columns),), walk)
    block = (ROW_BLOCK, depth, 1024 if product.rows <= ROW_BLOCK else 64)
    return Path(
        "skinny",
        arithmetic,
        multiply,
        (rows, columns),
        block,
        Cycles(max(cycles - fetch / 2, cycles / 2), 0, fetch),
    )


def _ways(target: Target, product: Product) -> Iterator[Path | None]:
    right = product.right
    arithmetic = arithmetics.densest(target, product.left.element, right.element, product.loop)
    yield _blocked(target, product, arithmetic)
    # Sums of two operands fit 16 bits, or only that many of their bits count.
    sums_fit = product.loop.size <= 2 or product.left.element.size == right.element.size == 1
    if (
        target.has_one_multiplier
        and arithmetic == arithmetics.PAIRS
        and sums_fit
        and product.rows >= _SKINNY_ROWS
    ):
        yield _crossed(target, product)
    if (right.column == right.element.size or product.columns == 1) and product.loop.name != "bool":
        yield _outer(target, product) if product.depth == 1 else _unpacked(target, product)
    if right.row == right.element.size and min(product.rows, product.columns) <= 2 * _SKINNY_ROWS:
        yield _dots(target, product, arithmetic)


def with_output(path: Path, target: Target, product: Product) -> Path:
    """Add the cycles to call the kernels, and to get the sums into `out`."""
    out, total, cycles = product.out, path.arithmetic.total, 2.0 * _CALL_CYCLES
    if product.columns % min(target.lanes(total.storage), path.tile[1]):
        cycles += product.rows * ceil_divide(product.depth, path.block[1]) * _PARTIAL_STORE_CYCLES
    if out.column != out.element.size and product.columns > 1:
        cycles += product.rows * (product.columns * (2 if abs(out.column) < 1024 else 5) + 10)
    elif not sums_go_to_out(product, total) or product.bias or product.activation:
        cycles += product.rows * (
            ceil_divide(product.columns, target.lanes(total.storage)) * (12 if product.activation else 2) + 6
        )
    return path._replace(cycles=path.cycles._replace(multiply=path.cycles.multiply + cycles))


def candidates(target: Target, product: Product) -> list[Path]:
    return [
        with_output(with_left(path, target, product), target, product)
        for path in _ways(target, product)
        if path
    ]


def choose(target: Target, product: Product) -> tuple[Product, Path]:
    """The cheapest path, for the product or for its transpose."""
    ways = [product, product.transposed]
    # Long adjacent rows of `out` settle it, which halves the time that choosing takes.
    wide = [each for each in ways if each.columns >= _WIDE and each.out.column == each.out.element.size]
    options = [
        (each, path) for each in ("force" not in T and wide[:1]) or ways for path in candidates(target, each)
    ]
    if "force" in T:
        return options[T["force"] % len(options)]
    return min(options, key=lambda option: sum(option[1].cycles))
