"""Quantities as people read them."""

from collections.abc import Sequence


def format_size(size: float) -> str:
    """Decimal units, as the Hub and disk makers count."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


def format_list(items: Sequence[str], most: int) -> str:
    """The first few, and how many more there are."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
