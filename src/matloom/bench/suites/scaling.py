"""Training over several ranks, and the link between them. It starts its own ranks, or joins torchrun's."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

from matloom.bench import tables as text
from matloom.bench.cases import PYTORCH, Case, Options
from matloom.bench.peers import optional_module
from matloom.bench.ranks.workload import MICROBATCHES_PER_RANK, Workload
from matloom.bench.results import Peer, Row
from matloom.bench.timing import median_and_spread

if TYPE_CHECKING:
    from matloom.bench.ranks.team import Team

STRATEGIES = ("data", "sharded", "tensor", "pipeline")

_SHAPES = {"cpu": (2048, 384, 1536), "cuda": (16384, 2048, 8192)}  # tokens, width, hidden units
_MESSAGES = (4, 1 << 10, 1 << 14, 1 << 18, 1 << 22, 1 << 25)
_MOST_OWN_RANKS = 8
_NOTE = (
    "speed-up: over one rank with as many threads, on the same batch. efficiency: speed-up over ranks.\n"
    "apart: the speed-up of ranks that share the batch and never communicate, which the hardware limits.\n"
    "communicating: includes waiting for other ranks. memory: the peak of the fullest rank's tensors."
)


def _launched_ranks() -> int | None:
    """How many ranks torchrun has started, if it has started this one."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    return int(os.environ["WORLD_SIZE"])


def _layout(options: Options) -> tuple[int, int]:
    """The ranks, and the threads of each."""
    torch = optional_module("torch")
    if torch is None or not torch.distributed.is_available():
        raise ImportError(
            "the scaling suite needs PyTorch, with torch.distributed: pip install 'matloom[torch]'"
        )
    cores, is_chosen = max(options.all_threads, 1), len(options.threads) == 1
    if (ranks := _launched_ranks()) is not None:
        return ranks, options.threads[-1]
    if options.device == "cuda":
        ranks = max(torch.cuda.device_count(), 1)
    elif is_chosen:
        ranks = min(max(cores // options.threads[0], 2), _MOST_OWN_RANKS)
    else:
        ranks = 4 if cores >= 4 else 2
    return ranks, options.threads[0] if is_chosen else max(cores // ranks, 1)


def follows(options: Options) -> bool:
    """On all of torchrun's ranks but the first, do what the first asks until it has finished."""
    if _launched_ranks() is None or int(os.environ["RANK"]) == 0:
        return False
    from matloom.bench.ranks.team import follow_torchrun

    follow_torchrun(options.device)
    return True


class _Session:
    """What the cases share. The ranks start with the first that runs, and end when the last is dropped."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.ranks, self.threads = _layout(options)
        if self.ranks < 2:
            raise ValueError(
                f"the scaling suite needs at least 2 ranks on {options.device}, and has {self.ranks}"
            )
        doubled = [1 << power for power in range(1, (self.ranks - 1).bit_length())]
        self.counts = [*([] if options.quick else doubled), self.ranks]
        self.rounds = 3 if options.quick else 5

    @cached_property
    def team(self) -> Team:
        from matloom.bench.ranks.team import Team

        return Team(self.options.device, None if _launched_ranks() else self.ranks)

    def workloads(self) -> Iterator[Workload]:
        """Tokens and hidden units are rounded up, so that every number of ranks divides them."""
        options, unit = self.options, math.lcm(*self.counts)
        for dtype in options.dtypes or ("float32",):
            if dtype not in ("float32", "bfloat16"):
                raise ValueError(f"the scaling suite trains in float32 or bfloat16, not {dtype}")
            for tokens, width, hidden in options.shapes or (_SHAPES[options.device],):
                tokens, hidden = tokens + -tokens % (unit * MICROBATCHES_PER_RANK), hidden + -hidden % unit
                yield Workload(tokens, width, hidden, self.ranks, dtype, options.device)

    def row(self, group: str, label: str, times: list[float]) -> partial[Row]:
        seconds, spread = median_and_spread(times)
        place = partial(Row, suite="scaling", group=group, threads=self.threads, device=self.options.device)
        return partial(place, label=label, seconds=seconds, spread=spread)


def cases(options: Options) -> Iterator[Case]:
    session = _Session(options)
    case = partial(Case, threads=session.threads, device=options.device, headline=True)
    group = f"All-reduce over {session.ranks} ranks"
    yield case(group=group, label="interconnect", prepare=partial(_interconnect, session, group))
    for work in session.workloads():
        group = (
            f"A training step in {work.dtype}: {work.tokens} tokens through {work.blocks} blocks of "
            f"{work.width}x{work.hidden}, {text.plural(session.threads, 'thread')} a rank"
        )
        for strategy in STRATEGIES:
            prepare = partial(_training, session, group, work, strategy)
            yield case(group=group, label=strategy, dtype=work.dtype, prepare=prepare)


def _interconnect(session: _Session, group: str) -> list[Row]:
    from matloom.bench.ranks import jobs

    rows = []
    for size in _MESSAGES:
        times = session.team.run(partial(jobs.all_reduce, size, session.options.device, session.rounds))
        row = session.row(group, f"all-reduce of {size} bytes", times)
        rows.append(row(bytes=size, details={"ranks": session.ranks}))
    return rows


def _ratio(theirs: list[float], ours: list[float]) -> tuple[float, float]:
    return median_and_spread([their / own for their, own in zip(theirs, ours, strict=True)])


def _training(session: _Session, group: str, work: Workload, strategy: str) -> list[Row]:
    from matloom.bench.ranks.jobs import Entry, train

    counts = [1, *session.counts]
    # On most CPUs, plain PyTorch takes minutes over a step in bfloat16.
    has_peer = PYTORCH in session.options.libraries and (work.dtype == "float32" or work.device == "cuda")
    entries = [Entry(1)]
    for ranks in session.counts:
        entries += [Entry(ranks, apart=True), Entry(ranks), *[Entry(ranks, accelerated=False)] * has_peer]
    measured = session.team.run(partial(train, work, strategy, entries, session.threads, session.rounds))
    rows = []
    for ranks in counts:
        own, plain = measured[Entry(ranks)], measured.get(Entry(ranks, accelerated=False))
        apart = measured.get(Entry(ranks, apart=True), own)
        speedup, peers = _ratio(measured[Entry(1)].seconds, own.seconds)[0], []
        if plain:
            (ratio, spread), seconds = _ratio(plain.seconds, own.seconds), median_and_spread(plain.seconds)[0]
            peers = [Peer(name=PYTORCH, seconds=seconds, ratio=ratio, spread=spread, error=plain.error)]
        details = {
            "strategy": strategy,
            "ranks": ranks,
            "speedup": speedup,
            "efficiency": speedup / ranks,
            "speedup_apart": _ratio(measured[Entry(1)].seconds, apart.seconds)[0],
            "communication_share": own.communication_share,
            "memory_bytes": own.peak_bytes,
        }
        row = session.row(group, f"{strategy}, {text.plural(ranks, 'rank')}", own.seconds)
        rows.append(row(dtype=work.dtype, flops=work.flops, error=own.error, peers=peers, details=details))
    return rows


def _bus_bandwidth(row: Row) -> str:
    """What each rank sends in a second, if the sum goes round a ring."""
    ranks = row.number("ranks")
    return text.figure(row.bytes_per_s * 2 * (ranks - 1) / ranks / 1e6)


def tables(rows: list[Row]) -> Iterator[text.Table]:
    if "strategy" not in rows[0].details:
        size: text.Column = (
            "message",
            lambda row: text.size(row.bytes) if row.bytes >= 1000 else f"{row.bytes:.0f} B",
        )
        yield text.tabulate(rows, [size, text.TIME, ("MB/s a link", _bus_bandwidth)])
        return
    columns: list[text.Column] = [
        *(text.LABEL, text.TIME),
        ("speed-up", lambda row: text.times(row.number("speedup"))),
        ("apart", lambda row: text.times(row.number("speedup_apart"))),
        ("efficiency", lambda row: f"{row.number('efficiency'):.0%}"),
        ("communicating", lambda row: f"{row.number('communication_share'):.0%}"),
        ("memory", lambda row: text.size(row.number("memory_bytes"))),
        *text.peer_columns(rows),
    ]
    yield text.tabulate(rows, columns, note=_NOTE)
