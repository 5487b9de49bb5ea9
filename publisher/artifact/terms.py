"""The terms that a model's weights come under: its own licence, its families' and its sources' gating."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from publisher.artifact.manifest import Lineage, Manifest, Origin
from publisher.families.family import Family
from publisher.families.known import FAMILIES

# As in cc-by-nc-4.0, sai-nc-community and flux-1-dev-non-commercial-license.
_NON_COMMERCIAL = re.compile(r"(^|[-_. ])nc($|[-_. ])|non[-_. ]?commercial|research", re.IGNORECASE)


def origins_of(lineage: Lineage) -> list[Origin]:
    """Every input that gives weights, the source first."""
    merged = [each.origin for each in lineage.loras] + [each.origin for each in lineage.embeddings]
    return [lineage.source, *lineage.swaps.values(), *lineage.controlnets.values(), *merged]


def hub_origins(lineage: Lineage) -> list[Origin]:
    return [origin for origin in origins_of(lineage) if origin.kind == "repo"]


def license_name_of(family: Family) -> str:
    return family.license_name or family.license


def _official_family(origin: Origin) -> Family | None:
    repo = origin.name.lower() if origin.kind == "repo" else None
    return next(
        (each for each in FAMILIES.values() if each.repo.lower() == repo or origin.sha256 in each.files), None
    )


@dataclass(frozen=True)
class Terms:
    """`license` is the name of the licence that the recipe states. `family` is the model's, where known.

    `gated` are the sources that the Hub says are gated.
    """

    license: str
    lineage: Lineage
    family: str | None
    gated: tuple[str, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        name = manifest.license_name or manifest.license
        return cls(name, manifest.lineage, manifest.family, manifest.gated or ())

    @property
    def own_family(self) -> Family | None:
        """A lone VAE has that of the repository that it came from."""
        return FAMILIES.get(self.family or "") or _official_family(self.lineage.source)

    @property
    def families(self) -> list[Family]:
        """The official models that it was tuned from, or has a part of."""
        named = FAMILIES.get(self.lineage.family or "")
        found = (self.own_family, named, *map(_official_family, origins_of(self.lineage)))
        return list({family.name: family for family in found if family}.values())

    @property
    def gated_repos(self) -> list[str]:
        return _distinct([*(family.repo for family in self.families if family.is_gated), *self.gated])

    @property
    def non_commercial_licenses(self) -> list[str]:
        names = [license_name_of(family) for family in self.families if family.is_non_commercial]
        return _distinct([*names, *filter(_NON_COMMERCIAL.search, [self.license])])

    @property
    def restrictions(self) -> list[str]:
        """Why the model must not become public unless its maintainer says so, as clauses."""
        return [
            *(f"{name} is a non-commercial licence" for name in self.non_commercial_licenses),
            *(f"{repo} is gated" for repo in self.gated_repos),
        ]


def _distinct(names: Iterable[str]) -> list[str]:
    """The Hub's names ignore case. The first spelling counts."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name.lower(), name)
    return list(spellings.values())
