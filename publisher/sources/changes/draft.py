"""A pipeline that has been read, and is not yet a checkpoint."""

from dataclasses import dataclass

from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.families.known import FAMILIES
from publisher.sources.formats.blueprint import Blueprint, architecture_of, family_of
from publisher.sources.formats.description import Description
from publisher.sources.locations.places import Place


@dataclass
class Draft:
    """A source on its way to a checkpoint. `family` is the one that it is named as, if any."""

    place: Place
    blueprint: Blueprint
    networks: dict[str, Network]
    said: Description
    family: str | None

    def checked_family(self) -> str:
        named, found = self.family, family_of(self.blueprint)
        if named and architecture_of(named) != architecture_of(found):
            raise SourceError(
                f"{self.place} describes {FAMILIES[found].title}, not {named}. Correct `family`."
            )
        return named if named and "sd15-inpaint" not in (named, found) else found
