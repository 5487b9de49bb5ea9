"""Which graphs a variant has, and what each is traced from."""

from typing import Any

from publisher.checkpoint import Checkpoint
from publisher.errors import BuildError
from publisher.families.components import network_of, recipe_name, role_of
from publisher.families.slots import QWEN3, T5
from publisher.networks.kinds import kind_of
from publisher.precisions import PRECISIONS
from publisher.recipe.spec import Recipe, Variant
from publisher.template import GraphSpec

# These say how a config was saved, and nothing about the network.
_BOOKKEEPING = {"architectures", "dtype", "torch_dtype", "transformers_version"}


def _without_bookkeeping(config: dict[str, Any]) -> dict[str, Any]:
    """What is left is the same for all checkpoints of one architecture, which then share a template."""
    return {
        key: _without_bookkeeping(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).startswith("_") and key not in _BOOKKEEPING
    }


def components_of(recipe: Recipe, checkpoint: Checkpoint) -> list[str]:
    present = checkpoint.components
    if absent := set(recipe.components or ()) - set(map(recipe_name, present)):
        raise BuildError(f"`components` names {', '.join(sorted(absent))}, which the source does not have.")
    return [name for name in present if recipe.components is None or recipe_name(name) in recipe.components]


def graph_spec(checkpoint: Checkpoint, variant: Variant, component: str) -> GraphSpec:
    """Holds little that the graph does not depend on, so that templates are shared widely."""
    network, role = checkpoint.networks[network_of(component)], role_of(component)
    assert role is not None
    spec = GraphSpec(
        component=component,
        role=role,
        class_name=network.class_name,
        config=_without_bookkeeping(network.config),
        geometry=checkpoint.geometry,
        precision=variant.precision_of(component),
        io_precision="fp32" if variant.fp32_io else PRECISIONS[variant.precision].arithmetic,
        target=variant.target,
        opset=variant.opset,
        size=None if role == "text_encoder" else variant.size,
        batch=variant.batch,
        keep_fp32=variant.modules_in_fp32(component),
        weights=variant.weights_of(component, is_language_model=network.class_name in (T5, *QWEN3)),
    )
    return kind_of(network.class_name).tune(spec, network)


def sharing_weights(specs: list[GraphSpec]) -> list[list[GraphSpec]]:
    """The specs in groups that have one weights file: a denoiser's two graphs, or any other alone."""
    groups: dict[str, list[GraphSpec]] = {}
    for spec in specs:
        groups.setdefault(
            recipe_name(spec.component) if spec.role != "control" else spec.component, []
        ).append(spec)
    return list(groups.values())
