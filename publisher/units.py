"""Quantities as people read them."""


def format_size(size: float) -> str:
    """Decimal units, as the Hub and disk makers count."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
