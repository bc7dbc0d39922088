"""Paths that read the right operand where it lies: it is small, or too few rows use it to repay packing."""

from matloom.cpu import host
from matloom.cpu.blocked import ROW_BLOCK, WHOLE, casts, depth_block, tile_shape
from matloom.cpu.costs import LATENCY, cached_bytes, crowding, overlapped, tile_cycles
from matloom.cpu.kernels.access import LINE
from matloom.cpu.kernels.arithmetic import PAIRS, Arithmetic, plain
from matloom.cpu.kernels.dots import Dots, emit_dots
from matloom.cpu.kernels.outer import emit_outer
from matloom.cpu.kernels.readers import Words, in_place, is_ready
from matloom.cpu.kernels.tiles import Tiling, Walk, emit_tiles
from matloom.cpu.product import Product
from matloom.cpu.schedule import OVERRUN, Cycles, Kernel, Path, even_block
from matloom.cpu.targets import Target
from matloom.formats.layout import ceil_divide

FEW_ROWS = 32

_SHORT_ROW_BYTES = 2048
_LONGEST_ROW_BYTES = 64 << 10  # In a block. Every thread may pack a copy.


def _needs_no_prefetch(product: Product, run_bytes: int) -> bool:
    """One row against wide numbers is so little work that the loads themselves run far enough ahead."""
    return product.rows == 1 and product.right.element.size >= 4 and run_bytes > _SHORT_ROW_BYTES


def _skinny_walk(product: Product, walk: Walk, span: int) -> tuple[Walk, bool]:
    """A few of the right operand's rows at a time, from end to end, is the order in which memory is fastest.

    Also tells whether to prefetch.
    """
    pitch, row_bytes, is_low = (
        product.right.row,
        product.columns * product.right.element.size,
        product.rows <= 2,
    )
    is_short = row_bytes <= _SHORT_ROW_BYTES
    # Fewer streams are faster, and deeper chunks spread a tile's overhead.
    depth = 32 if not is_low else 16 if is_short or product.right.element.size < 4 else 8
    # The processor's own prefetcher follows rows in its caches well enough.
    is_far = product.depth * row_bytes > (cached_bytes() if is_low else host.caches().l2)
    is_far &= not _needs_no_prefetch(product, row_bytes)
    return walk._replace(
        span=span, chunk=depth, ahead=depth * pitch if is_short else 4 * LINE, pace=pitch
    ), is_far


def along_rows(target: Target, product: Product) -> Path | None:
    """Tiles on a right operand whose columns are adjacent."""
    right, arithmetic, l2 = product.right, plain(product.loop), host.caches().l2
    reader, shape = in_place(casts(right, product.loop), arithmetic), tile_shape(target, product.rows)
    lanes, size = target.lanes(arithmetic.word), right.element.size
    width, vectors = shape[1] * lanes, ceil_divide(product.columns, lanes)
    total_bytes = product.depth * product.columns * size
    walk = Walk(0, 0, reader.step_bytes, right.row, 0, WHOLE, depth_block(product.depth, arithmetic))
    if total_bytes * crowding(right.row) <= l2 // 4 or (vectors <= shape[1] and abs(right.row) <= 4 * LINE):
        name, block, is_far = "small", (ROW_BLOCK, walk.chunk, 1024), False
        effort = 1.03 if total_bytes > host.caches().l1 else 1
    elif product.rows <= FEW_ROWS:
        walk, is_far = _skinny_walk(product, walk, width if product.rows > shape[0] else WHOLE)
        name, block = "skinny", (ROW_BLOCK, walk.chunk, l2 // 4 // (product.rows * arithmetic.word.size))
        effort = 1.15
    else:
        return None
    # Partial loads are slower, and so are 32-bit multiplies than the dot products that packing would allow.
    effort *= (1.5 if product.columns < lanes else 1) * (1 if product.loop.is_float or size >= 4 else 2)
    widening = 0 if isinstance(reader, Words) else 1.5 if size > 1 else 3
    chunk = min(walk.chunk, product.depth)
    cycles = (
        effort * tile_cycles(product.rows, chunk, vectors, shape, widening) * product.depth / max(chunk, 1)
    )
    multiply = Kernel(emit_tiles, (Tiling(arithmetic, reader, *shape, "rows" if is_far else None),), walk)
    return Path(name, arithmetic, multiply, (shape[0], width), block, overlapped(cycles, total_bytes))


def outer(target: Target, product: Product) -> Path:
    """For a depth of 1 and adjacent columns."""
    arithmetic = plain(product.loop)
    lanes = target.lanes(arithmetic.word)
    multiply = Kernel(emit_outer, (arithmetic, casts(product.right, product.loop)), Walk(0, 0, 0, 0, 0, 0, 1))
    cycles = Cycles(product.rows * (2 * product.columns / lanes + 8), 0, 0)
    return Path("small", arithmetic, multiply, (1, lanes), (ROW_BLOCK // 3, 1, 2048), cycles)


def along_depth(target: Target, product: Product, arithmetic: Arithmetic) -> Path:
    """Dot products, for a right operand whose depths are adjacent."""
    arithmetic = PAIRS if arithmetic.biased else arithmetic
    lanes, size, chain = (
        target.lanes(arithmetic.word),
        product.right.element.size,
        casts(product.right, product.loop),
    )
    rows, columns, run = min(6, target.registers // 5), min(4, lanes), lanes * arithmetic.run
    if product.rows == 1:
        rows, columns = 1, min(8 if product.columns > 4 else 4, lanes)

    # The columns of a tile stay in the first-level cache while every row passes, and the rows in the second.
    (l1, l2, _), block_rows = host.caches(), min(product.rows, ROW_BLOCK)
    chunk = min(128 * run, l1 // 2 // (4 * size) // LINE * LINE)
    # Rows that lie side by side are packed a whole vector of them at a time.
    held_rows = block_rows + OVERRUN * (0 < abs(product.left.row) < abs(product.left.column))
    row_bytes = min(min(l2, 1 << 20) // 2 // held_rows, _LONGEST_ROW_BYTES)
    depth = even_block(product.depth, max(chunk, row_bytes // arithmetic.left.size), LINE)
    walk = Walk(0, 0, product.right.column, 0, 0, 0, even_block(depth, chunk, LINE))
    total_bytes = product.depth * product.columns * size
    if product.items * total_bytes > cached_bytes() and not _needs_no_prefetch(product, product.depth * size):
        walk = walk._replace(
            ahead=walk.chunk * size, pace=ceil_divide(LINE * size, ceil_divide(block_rows, rows))
        )

    strips = ceil_divide(product.rows, rows)
    height, widening = product.rows / strips, 0 if is_ready(chain, arithmetic.right) else 1.5
    step = max(LATENCY / (2 if product.rows * columns <= 4 else 1), (height + widening) * columns * 0.55)
    tile = (
        ceil_divide(product.depth, run) * step + 20 + columns * (3 * height + 6 * (product.depth % run > 0))
    )
    cycles = overlapped(strips * ceil_divide(product.columns, columns) * tile, total_bytes)
    multiply = Kernel(emit_dots, (Dots(arithmetic, chain, rows, columns),), walk)
    block = (ROW_BLOCK, depth, 1024 if product.rows <= ROW_BLOCK else 64)
    return Path("skinny", arithmetic, multiply, (rows, columns), block, cycles)
