"""Output that commands share. Results go to stdout; errors, notices and progress go to stderr."""

import json
import re
from collections.abc import Iterable, Sequence

import click

# Manifests and checkpoints are other people's text, which must not drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def echo(text: object = "", *, err: bool = False) -> None:
    click.echo(printable(str(text)), err=err)


def print_error(message: str) -> None:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {printable(message)}", err=True)


def confirmed(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        return False


def print_json(value: object) -> None:
    """Print JSON values; a path or the like becomes its text."""
    click.echo(json.dumps(value, indent=2, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, err: bool = False) -> None:
    """Aligned columns that are never cut or wrapped, so that digests can be copied and lines searched."""
    lines = [list(headers), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    head, *body = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    click.echo("\n".join([click.style(head, bold=True), *body]), err=err)
