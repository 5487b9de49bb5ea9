"""Tells by its name a transformer that has its family's tensors, and is sampled in another way."""

import re

from publisher.checkpoint import SCHEDULER_FILE
from publisher.families.family import Family, Relative
from publisher.recipe.spec import Sampling
from publisher.sources.changes.draft import Draft
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place


def relative_named(place: Place, family: Family) -> Relative | None:
    names = [name.lower() for name in model_files.own_names(place)]
    found = (each for each in family.relatives if any(re.search(each.name_pattern, name) for name in names))
    return next(found, None)


def sampling_of(relative: Relative | None) -> Sampling:
    card = relative and relative.sampling
    return Sampling(steps=card.steps, guidance=card.guidance) if card else Sampling()


def heed_name(place: Place, draft: Draft, *, has_own_configs: bool) -> None:
    """Give the draft the settings of the transformer at the place. Its own configs count first."""
    blueprint = draft.blueprint
    relative = relative_named(place, blueprint.family())
    if relative is None and not has_own_configs:
        return  # It is taken for a fine-tune of the transformer that the draft describes.
    draft.sampling = sampling_of(relative)
    if relative and not has_own_configs:
        blueprint.index |= relative.index
        blueprint.scheduler |= relative.scheduler
        blueprint.originals.pop(SCHEDULER_FILE, None)
    if relative and (relative.sampling or not has_own_configs):
        blueprint.notes.append(f"By its name it is {relative.title}, and it is sampled as that is.")
