"""Jinja for Markdown, in which every value stays text unless a filter makes it something else."""

import functools
import json
import re
import shlex
from pathlib import Path
from urllib.parse import quote

from jinja2 import FileSystemLoader, StrictUndefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel

from publisher.units import format_size

TEMPLATES = Path(__file__).with_name("card_templates")

# An underscore inside a word means nothing to Markdown. `$` starts mathematics on the Hub.
_MARKUP = re.compile(r"[\\`*\[\]<>&|#~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\.)(?=\s*$)(?!)")
_BLOCK_START = re.compile(r"^([-+=:])|^(\d+)([.)])(?=\s|$)")


class Markdown(str):
    """Text that is Markdown already."""


def one_line(value: object) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in str(value)).split())


def text(value: object) -> Markdown:
    if isinstance(value, Markdown):
        return value
    escaped = _MARKUP.sub(lambda match: "\\" + match[0], one_line(value))
    return Markdown(_BLOCK_START.sub(lambda match: f"{match[2] or ''}\\{match[1] or match[3]}", escaped))


def paragraphs(value: str) -> Markdown:
    return Markdown("\n\n".join(text(part) for part in re.split(r"\n\s*\n", value) if part.strip()))


def code(value: object) -> Markdown:
    """A code span, fit for a table's cell too."""
    content = one_line(value)
    if re.search(r"[`|\\]", content) or not content:
        return Markdown(f"<code>{text(content)}</code>")
    return Markdown(f"`{content}`")


def link(label: object, url: str) -> Markdown:
    return Markdown(f"[{text(label)}]({quote(url, safe=':/@+%?=#')})")


def image(label: object, path: str) -> Markdown:
    return Markdown(f"![{text(label)}]({quote(path, safe=':/')})")


def python(value: object) -> Markdown:
    """A Python literal, on one line so that it cannot end its code block."""
    return Markdown(json.dumps(value))


def shell(value: object) -> Markdown:
    return Markdown(shlex.quote(one_line(value)))


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        """Every record inherits methods from pydantic that read files and unpickle."""
        is_inherited = isinstance(obj, BaseModel) and hasattr(BaseModel, attr)
        return not is_inherited and super().is_safe_attribute(obj, attr, value)


@functools.cache
def environment() -> ImmutableSandboxedEnvironment:
    """Sandboxed, because a recipe may bring a template along."""
    jinja = _Sandbox(
        loader=FileSystemLoader(TEMPLATES),
        finalize=text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters |= {
        function.__name__: function for function in (paragraphs, code, link, image, python, shell)
    }
    jinja.filters |= {
        "markdown": Markdown,
        "size": format_size,
        "codes": lambda values: Markdown(", ".join(map(code, values))),
    }
    jinja.tests["matches"] = lambda value, pattern: bool(re.match(pattern, value))
    return jinja
