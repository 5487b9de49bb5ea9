"""Finds the components that `pull --component` names."""

from collections.abc import Sequence

from publisher.artifact.manifest import Manifest
from publisher.errors import PublisherError
from publisher.families.components import slot_of
from publisher.recipe.names import choices_hint


def components_named(manifest: Manifest, names: str | Sequence[str]) -> tuple[str, ...]:
    """Give the manifest's components that have these names, or all of them if none is named.

    A slot's name, such as `vae`, stands for each of its graphs. A component that this version does not
    know answers to its own name.
    """
    chosen: set[str] = set()
    for name in [names] if isinstance(names, str) else names:
        matches = {one for one in manifest.components if name.lower() == one.lower()}
        matches = matches or {
            one for one in manifest.components if (slot := slot_of(one)) and slot.name == name.lower()
        }
        if not matches:
            hint = choices_hint(name, manifest.components)
            raise PublisherError(f"{manifest.name}:{manifest.tag} has no component {name}. {hint}")
        chosen |= matches
    return tuple(name for name in manifest.components if name in chosen or not chosen)
