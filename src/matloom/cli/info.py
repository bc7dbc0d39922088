"""`matloom info`: what matloom sees of this machine."""

from dataclasses import asdict

from matloom.cli.output import JsonOption, console, print_json, table


def info(as_json: JsonOption = False) -> None:
    """Show the processor, the target chosen for it, threads, caches, GPUs and versions.

    Example: matloom info --json
    """
    from matloom.bench.machine import describe
    from matloom.jit import cache

    machine, cache_dir = describe(), str(cache.directory())
    if as_json:
        print_json({**asdict(machine), "cache_dir": cache_dir})
        return
    facts = {
        "CPU": machine.cpu,
        "target": machine.target,
        "threads": str(machine.threads),
        "caches": ", ".join(f"{level} {size >> 10:,} KiB" for level, size in machine.caches.items()),
        "GPUs": ", ".join(machine.gpus) or "none",
        "system": machine.system,
        "kernel cache": cache_dir,
        **machine.versions,
    }
    console().print(table("", ("", ""), facts.items(), text_columns=2))
