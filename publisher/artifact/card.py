"""Model cards: pure functions of manifests and a recipe's `card` section."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import yaml
from jinja2 import Template, TemplateSyntaxError

from publisher.artifact.card_facts import Facts, RowFacts, describe_license, describe_origin, describe_port
from publisher.artifact.card_markdown import environment, one_line
from publisher.artifact.manifest import Manifest
from publisher.artifact.summary import Summary
from publisher.errors import RecipeError
from publisher.recipe.spec import Card

_HELPERS = {helper.__name__: helper for helper in (describe_license, describe_origin, describe_port)}
_DUMPER = yaml.CSafeDumper if yaml.__with_libyaml__ else yaml.SafeDumper


def _front_matter(metadata: dict[str, Any], tags: Sequence[str]) -> str:
    metadata["tags"] = list(dict.fromkeys(map(one_line, [*metadata["tags"], *tags])))
    return f"---\n{yaml.dump(metadata, Dumper=_DUMPER, sort_keys=False, width=10_000)}---\n\n"


@functools.cache
def _compile(source: str) -> Template:
    return environment().from_string(source)


def render_card(manifest: Manifest, card: Card, repo_id: str | None = None) -> str:
    """A maintainer's template makes the body; the Hub's metadata always comes from the manifest."""
    facts = Facts(manifest, repo_id)
    context = {"manifest": manifest, "facts": facts, "text": card.text, "repo_id": repo_id, **_HELPERS}
    if card.template is None:
        body = environment().get_template("variant.md").render(context)
    else:
        try:
            body = _compile(card.template.read_text(encoding="utf-8-sig")).render(context)
        except TemplateSyntaxError as error:
            raise RecipeError(
                f"{card.template}:{error.lineno}: not a Jinja template: {error.message}"
            ) from error
        except Exception as error:  # A template's expressions can raise anything.
            raise RecipeError(f"The card template {card.template} failed: {error}") from error
        terms = environment().get_template("terms.md").render(context)
        if facts.terms.restrictions and terms not in body:
            body += "\n\n" + environment().get_template("license.md").render(context)
    return _front_matter(facts.metadata, card.tags) + body


def render_overview(
    summaries: Iterable[Summary],
    manifest_of: Callable[[str], Manifest],
    repo_id: str | None,
    aliases: Mapping[str, str],
) -> str:
    """A table of the variants, with the default first. One manifest is read for each lineage among them."""
    default = aliases.get("default")
    ordered = sorted(summaries, key=lambda one: (one.tag != default, one.variant.target, one.tag))
    if not ordered:
        return "No variant is offered here.\n"
    names: dict[str, list[str]] = {}
    for alias, tag in sorted(aliases.items()):
        names.setdefault(tag, []).append(alias)
    alike: dict[str, list[str]] = {}
    for summary in ordered:
        alike.setdefault(summary.origins, []).append(summary.tag)
    lineages = [(tags, Facts(manifest_of(tags[0]), repo_id)) for tags in alike.values()]
    # The Hub shows one licence for the repository, which must not be the freest of its variants'.
    first = max((facts for _, facts in lineages), key=lambda facts: len(facts.terms.restrictions))
    variants = [RowFacts(summary) for summary in ordered]
    context = {"variants": variants, "lineages": lineages, "facts": first, "manifest": first.manifest}
    body = (
        environment().get_template("overview.md").render(context, repo_id=repo_id, aliases=names, **_HELPERS)
    )
    tags = [tag for row in variants for tag in row.tags]
    return _front_matter(first.metadata, tags) + body
