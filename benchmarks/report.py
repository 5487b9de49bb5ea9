"""The results as a Markdown table and as a chart."""

from html import escape

from benchmarks.measuring import Measure, Row

_LEFT, _WIDTH, _PITCH = 330, 380, 40


def _cell(measure: Measure | None) -> str:
    return f"{measure.seconds:.3g} s, {measure.gigabytes:.2g} GB" if measure else ""


def table(rows: list[Row]) -> str:
    lines = ["| Work | publisher | Against | Its time and memory | Ratio | Goal |", "|---" * 6 + "|"]
    for row in rows:
        ratio = f"{row.peer.seconds / row.ours.seconds:.2f}x" if row.peer else ""
        lines.append(
            f"| {row.work} | {_cell(row.ours)} | {row.against} | {_cell(row.peer)} | {ratio} | {row.goal} |"
        )
    return "\n".join(lines)


def grid(columns: dict[str, dict[str, Measure]]) -> str:
    """A column for each model and a line for each command."""
    lines = [f"| Command | {' | '.join(columns)} |", "|---" * (1 + len(columns)) + "|"]
    for command in max(columns.values(), key=len):
        lines.append(
            f"| {command} | {' | '.join(_cell(column.get(command)) for column in columns.values())} |"
        )
    return "\n".join(lines)


def chart(rows: list[Row]) -> str:
    """Each pair of bars has its own scale."""
    pairs = [(row.work, row.ours.seconds, row.peer.seconds) for row in rows if row.peer]
    height = _PITCH * len(pairs) + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="790" height="{height}"',
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="20"><tspan fill="#1f6feb">■ publisher</tspan> '
        '<tspan fill="#8c959f">■ peer</tspan>'
        " (shorter is faster; each pair has its own scale)</text>",
    ]
    for at, (work, *times) in enumerate(pairs):
        top = 36 + at * _PITCH
        parts.append(f'<text x="{_LEFT - 10}" y="{top + 19}" text-anchor="end">{escape(work)}</text>')
        for y, seconds, colour in zip((top, top + 15), times, ("#1f6feb", "#8c959f"), strict=True):
            width = round(_WIDTH * seconds / max(times))
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width}" height="13" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + width + 6}" y="{y + 11}">{seconds:.3g} s</text>')
    return "\n".join([*parts, "</svg>\n"])
