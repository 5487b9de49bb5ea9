"""The card on a repository's main branch, which is what the Hub shows to visitors.

It is made in two steps, because commands such as `rollback` must update it and have no recipe. The recipe
gives a frame: the maintainer's text, with a mark where each section goes. Any command can fill in the
sections. So no template is ever taken from a registry.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from publisher.artifact.card import front_matter, render, values_for
from publisher.artifact.card_facts import Facts, RowFacts
from publisher.artifact.card_markdown import Markdown
from publisher.artifact.ledger import NAMESPACE_MARK
from publisher.artifact.manifest import Manifest
from publisher.artifact.ranking import rank
from publisher.artifact.summary import Frame, Summary
from publisher.recipe.spec import Card
from publisher.targets.providers import TARGETS

_SECTIONS = ("summary", "samples", "settings", "variants", "usage", "lineage", "license")
_MARK = re.compile(rf"<!-- section: ({'|'.join(_SECTIONS)}) -->\n?")


def _mark(section: str) -> Markdown:
    return Markdown(f"<!-- section: {section} -->")


def frame_of(card: Card, manifest: Manifest, *, on_hub: bool) -> Frame:
    """`manifest` is that of the variant that the page features."""
    repo_id = f"{NAMESPACE_MARK}/{manifest.name}" if on_hub else None
    values = values_for(manifest, card, repo_id) | {"section": _mark}
    body = render("overview.md", values, card.overview_template)
    return Frame(body=body, tags=card.tags, publisher_url=card.publisher_url)


def _shared_metadata(featured: Facts, strictest: Facts, lineages: Sequence[Facts]) -> dict[str, Any]:
    """The Hub shows one licence for the repository, which must not be the freest of its variants'."""
    metadata: dict[str, Any] = strictest.license_fields
    metadata |= {name: value for name, value in featured.metadata.items() if not name.startswith("license")}
    metadata["tags"] = [tag for facts in lineages for tag in facts.metadata["tags"]]
    if len({repr(facts.base_fields) for facts in lineages}) > 1:
        # No one relation is true of them all.
        metadata.pop("base_model_relation", None)
        bases = [base for facts in lineages for base in facts.base_fields.get("base_model", ())]
        metadata["base_model"] = list(dict.fromkeys(bases))
    return metadata


@dataclass(frozen=True)
class FrontPage:
    """It shows the samples and settings of the variant `featured`. `is_served` says that main holds that."""

    summaries: Iterable[Summary]
    manifest_of: Callable[[str], Manifest]
    repo_id: str | None
    aliases: Mapping[str, str]
    featured: str
    is_served: bool = False

    @cached_property
    def _rows(self) -> list[RowFacts]:
        """The featured variant first, then by target, and within a target the most recommended first."""
        places = {name: place for place, name in enumerate(TARGETS)}

        def order(one: Summary) -> tuple[object, ...]:
            target = one.variant.target
            return one.tag != self.featured, places.get(target, len(places)), target, rank(one), one.tag

        return [RowFacts(summary) for summary in sorted(self.summaries, key=order)]

    def _lineages(self) -> list[tuple[list[str], Facts]]:
        """One manifest is read for each. A listed summary may be from a version that names them otherwise."""
        listed: dict[str, list[str]] = {}
        for row in self._rows:
            listed.setdefault(row.summary.origins, []).append(row.summary.tag)
        lineages: dict[str, tuple[list[str], Facts]] = {}
        for tags in listed.values():
            facts = Facts(self.manifest_of(tags[0]), self.repo_id)
            lineages.setdefault(facts.summary.origins, ([], facts))[0].extend(tags)
        return list(lineages.values())

    def render(self, frame: Frame) -> str:
        lineages = self._lineages()
        alike = [facts for _, facts in lineages]
        featured, strictest = alike[0], max(alike, key=lambda facts: len(facts.terms.restrictions))
        by_hardware: dict[str, list[RowFacts]] = {}
        for row in self._rows:
            by_hardware.setdefault(row.target.summary, []).append(row)
        names: dict[str, list[str]] = {}
        for alias, tag in sorted(self.aliases.items()):
            names.setdefault(tag, []).append(alias)
        shared = {"overview": True, "is_served": self.is_served, "aliases": names, "lineages": lineages}
        shared |= {"variants": self._rows, "by_hardware": by_hardware}

        unused = set(_SECTIONS)

        def section(mark: re.Match[str]) -> str:
            # A frame may come from anyone's registry, and must not multiply the page.
            if mark[1] not in unused:
                return ""
            unused.remove(mark[1])
            manifest = (strictest if mark[1] == "license" else featured).manifest
            values = values_for(manifest, Card(publisher_url=frame.publisher_url), self.repo_id)
            return render(f"overview/{mark[1]}.md", values | shared)

        body = frame.body.replace(NAMESPACE_MARK, (self.repo_id or "NAMESPACE").partition("/")[0])
        if strictest.terms.restrictions and _mark("license") not in body:
            body += "\n" + _mark("license")
        tags = [*frame.tags, *(tag for row in self._rows for tag in row.tags)]
        return front_matter(_shared_metadata(featured, strictest, alike), tags) + _MARK.sub(section, body)
