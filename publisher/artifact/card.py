"""A variant's card: a pure function of its manifest and a recipe's `card` section."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Template, TemplateSyntaxError

from publisher.artifact.card_facts import Facts, describe_license, describe_origin, describe_port
from publisher.artifact.card_markdown import Markdown, environment, one_line
from publisher.artifact.manifest import Manifest
from publisher.errors import RecipeError
from publisher.recipe.spec import Card

_HELPERS = {helper.__name__: helper for helper in (describe_license, describe_origin, describe_port)}
_DUMPER = yaml.CSafeDumper if yaml.__with_libyaml__ else yaml.SafeDumper


def front_matter(metadata: dict[str, Any], tags: Sequence[str]) -> str:
    metadata["tags"] = list(dict.fromkeys(map(one_line, [*metadata["tags"], *tags])))
    return f"---\n{yaml.dump(metadata, Dumper=_DUMPER, sort_keys=False, width=10_000)}---\n\n"


def values_for(manifest: Manifest, card: Card, repo_id: str | None) -> dict[str, Any]:
    """What every template is given."""
    return _HELPERS | {
        "manifest": manifest,
        "facts": Facts(manifest, repo_id),
        "text": card.text,
        "markdown": Markdown(card.markdown.strip("\n").rstrip()),
        "publisher_url": card.publisher_url,
        "repo_id": repo_id,
    }


@functools.cache
def _compile(source: str) -> Template:
    return environment().from_string(source)


def render(standard: str, values: Mapping[str, Any], own: Path | None = None) -> str:
    """The maintainer's `own` template, or else the standard one of this name."""
    if own is None:
        return environment().get_template(standard).render(values)
    try:
        return _compile(own.read_text(encoding="utf-8-sig")).render(values)
    except TemplateSyntaxError as error:
        raise RecipeError(f"{own}:{error.lineno}: not a Jinja template: {error.message}") from error
    except Exception as error:  # A template's expressions can raise anything.
        raise RecipeError(f"The card template {own} failed: {error}") from error


def render_card(manifest: Manifest, card: Card, repo_id: str | None = None) -> str:
    """A maintainer's template makes the body; the Hub's metadata always comes from the manifest."""
    values = values_for(manifest, card, repo_id)
    body, facts = render("variant.md", values, card.template), values["facts"]
    if card.template and facts.terms.restrictions and render("terms.md", values) not in body:
        body += "\n\n" + render("license.md", values)
    return front_matter(facts.metadata, card.tags) + body
