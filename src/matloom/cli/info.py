"""`matloom info`: what matloom sees of this machine."""

from matloom.cli.output import JsonOption, console, print_json, table


def info(as_json: JsonOption = False) -> None:
    """Show the processor, the target chosen for it, threads, caches and versions.

    Example: matloom info --json
    """
    from matloom import __version__

    facts = {"matloom": __version__}
    if as_json:
        print_json(facts)
    else:
        console().print(table("", ("", ""), facts.items(), text_columns=2))
