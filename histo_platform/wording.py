"""Putting counts, lists, users' text and faults into a message."""

from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(names: Iterable[str], most: int = 5) -> str:
    """The first few, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def printable(text: str) -> str:
    """File names and cells may hold escape codes, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def unexpected(error: Exception) -> str:
    return f"Unexpected {type(error).__name__}: {error}. Please report this."
