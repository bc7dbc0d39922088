"""Names and numbers as people type them."""

from __future__ import annotations

import difflib
import numbers
import re
import reprlib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

_LONGEST_NAME = 200
_NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?) ?([kmbgt]?)")
_THOUSANDS = re.compile(r"(?<=\d)[,_](?=\d{3}(?!\d))")
_POWERS = {"": 0, "k": 1, "m": 2, "b": 3, "g": 3, "t": 4}

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120


def show(value: object) -> str:
    """A user's value, cut to a length that suits a message."""
    return "a huge number" if isinstance(value, int) and value.bit_length() > 200 else _brief.repr(value)


def squash(name: str) -> str:
    """A name without case, spaces or punctuation: `RTX-4090` and `rtx 4090` are the same."""
    return "".join(character for character in name[:_LONGEST_NAME].casefold() if character.isalnum())


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+(?:\.\d+[a-z]*)?", name[:_LONGEST_NAME].casefold())


def unknown(
    what: str, name: object, known: Iterable[str], hint: str = "", aliases: Mapping[str, str] | None = None
) -> ValueError:
    """The error for a name that is not among `known`, with the nearest that are."""
    spelled = {squash(choice): choice for choice in known}
    targets = {squash(alias): choice for alias, choice in (aliases or {}).items()} | spelled
    close = difflib.get_close_matches(squash(name), targets, 4, 0.55) if isinstance(name, str) else []
    nearest = dict.fromkeys(targets[key] for key in close)
    if nearest:
        hint = f"nearest: {', '.join(nearest)}" + (hint and f"; {hint}")
    return ValueError(f"unknown {what} {show(name)}; {hint or 'choose from ' + ', '.join(spelled.values())}")


def choose(what: str, name: object, known: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """The one of `known` that `name` spells, directly or as an alias."""
    choices = list(known)
    spellings = {squash(alias): choice for alias, choice in (aliases or {}).items()}
    spellings |= {squash(choice): choice for choice in choices}
    if isinstance(name, str) and squash(name) in spellings:
        return spellings[squash(name)]
    raise unknown(what, name, choices, aliases=aliases)


def candidates(name: str, known: Iterable[str]) -> list[str]:
    """The names that `name` may stand for: itself, or else all that have each of its words."""
    choices = list(known)
    if same := [choice for choice in choices if squash(choice) == squash(name)]:
        return same
    asked = set(words(name))
    return [
        choice
        for choice in choices
        if asked and (asked <= set(words(choice)) or squash(name) in _leading_words(choice))
    ]


def _leading_words(name: str) -> set[str]:
    parts = words(name)
    return {squash("".join(parts[:end])) for end in range(1, len(parts))}


def parse_number(text: str, kilo: int = 1000) -> Decimal | None:
    """`8k`, `1.5T`, `2e12` or `32,768` as a number; None if it is not one."""
    match = _NUMBER.fullmatch(_THOUSANDS.sub("", text.strip().lower())) if len(text) < 50 else None
    return Decimal(match[1]) * kilo ** _POWERS[match[2]] if match else None


def whole_number(what: str, value: object, most: int, *, kilo: int = 1024) -> int:
    """`value` as an integer from 1 to `most`. Lengths count in binary (`8k` is 8192) unless `kilo` says."""
    number: Any = parse_number(value, kilo) if isinstance(value, str) else value
    if _within(number, 1, most) and int(number) == number:
        return int(number)
    # `100M` in binary is more than it looks.
    meant = f" ({number:,.0f})" if isinstance(number, Decimal) and most < number < 2 * most else ""
    raise ValueError(f"{what} must be a whole number from 1 to {most:,}, not {show(value)}{meant}")


def positive_number(what: str, value: object, least: float, most: float) -> float:
    # No suffixes here: the key already names a unit, so `80G` could only be misread.
    number: Any = parse_number(value) if isinstance(value, str) and value[-1:].isdigit() else value
    if _within(number, least, most):
        return float(number)
    raise ValueError(f"{what} must be a number from {least:g} to {most:g}, not {show(value)}")


def _within(number: Any, least: float, most: float) -> bool:
    real = isinstance(number, numbers.Real | Decimal) and not isinstance(number, bool)
    return real and least <= number <= most
