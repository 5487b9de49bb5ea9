"""A pipeline that has been read, and is not yet a checkpoint."""

from dataclasses import dataclass, field

from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.families.family import Family
from publisher.families.known import FAMILIES
from publisher.recipe.spec import Sampling
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.description import Description
from publisher.sources.locations.places import Place


@dataclass
class Draft:
    """A source on its way to a checkpoint."""

    place: Place
    blueprint: Blueprint
    networks: dict[str, Network]
    said: Description
    # The settings that the name of a transformer implies.
    sampling: Sampling = field(default_factory=Sampling)

    def checked_family(self) -> Family:
        """The named family, if the configs fit it. Their channels overrule it."""
        found = self.blueprint.family()
        named = FAMILIES[self.blueprint.named_family or found.name]
        is_freer = found.is_non_commercial and not named.is_non_commercial
        if named.architecture != found.architecture or is_freer:
            raise SourceError(f"{self.place} describes {found.title}, not {named.name}. Correct `family`.")
        return found if any("in_channels" in (each.marks or ()) for each in (named, found)) else named
