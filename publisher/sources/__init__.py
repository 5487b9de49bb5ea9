"""From the locations in a recipe to configs and tensors that are not yet read."""

from publisher.artifact.manifest import Lineage
from publisher.checkpoint import Checkpoint
from publisher.recipe.spec import Recipe
from publisher.sources.pinning import local_files, pin

__all__ = ["local_files", "open_checkpoint", "pin"]


def open_checkpoint(recipe: Recipe, lineage: Lineage) -> Checkpoint:
    """Download what the recipe needs, as `lineage` pins it, and apply the recipe's changes."""
    # Imported here because it needs numpy, which `pin` and the base install do without.
    from publisher.sources.assembly import assemble

    return assemble(recipe, lineage)
