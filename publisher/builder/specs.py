"""Which graphs a variant has, and what each is traced from."""

from typing import Any

from publisher.checkpoint import Checkpoint
from publisher.errors import BuildError
from publisher.families.components import STEP_ROLES, network_of, recipe_name, role_of
from publisher.families.slots import QWEN3, T5, VAE, Role
from publisher.networks.kinds import kind_of
from publisher.precisions import PRECISIONS
from publisher.recipe.spec import Recipe, Variant
from publisher.template import GraphSpec

# These say how a config was saved, and nothing about the network.
_BOOKKEEPING = {"architectures", "dtype", "torch_dtype", "transformers_version"}
_DECODER = VAE.components["decoder"]


def _without_bookkeeping(config: dict[str, Any]) -> dict[str, Any]:
    """What is left is the same for all checkpoints of one architecture, which then share a template."""
    return {
        key: _without_bookkeeping(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).startswith("_") and key not in _BOOKKEEPING
    }


def components_of(recipe: Recipe, variant: Variant, checkpoint: Checkpoint) -> list[str]:
    present = checkpoint.components
    if absent := set(variant.components or recipe.components or ()) - set(map(recipe_name, present)):
        raise BuildError(f"`components` names {', '.join(sorted(absent))}, which the source does not have.")
    listed = [name for name in present if recipe.components is None or recipe_name(name) in recipe.components]
    return list(filter(variant.includes, listed))


def _takes_int64(checkpoint: Checkpoint, variant: Variant, role: Role) -> bool:
    """OpenVINO GenAI gives int64, so IR takes that where it can."""
    if role in STEP_ROLES and checkpoint.is_edm:
        if variant.int64_inputs:
            raise BuildError(
                "`int64_inputs` does not fit this model, whose timesteps are noise levels between -2 and 2."
            )
        return False
    return role in (*STEP_ROLES, "text_encoder") and (variant.int64_inputs or variant.format == "openvino")


def _precision(variant: Variant, component: str, class_name: str) -> str:
    asked, possible = PRECISIONS[variant.precision_of(component)], kind_of(class_name).fields.precisions
    is_named, role = recipe_name(component) in variant.precisions, role_of(component)
    # Unlike ONNX, OpenVINO has convolutions in bf16. `with_narrower_decoder` decides for an unnamed decoder.
    if variant.format == "openvino" and (role in STEP_ROLES or (role == "decoder" and is_named)):
        possible = tuple(dict.fromkeys([*possible, "bf16"]))
    if asked.name in possible:
        return asked.name
    if asked.fallback and not is_named:
        return asked.fallback
    advice = " For weights of 8 bits, use `weights: int8`." if asked.is_calibrated else ""
    raise BuildError(
        f"{component} is a {class_name}, which can be built in {', '.join(possible)} and not in "
        f"{asked.name}.{advice}"
    )


def require_what_is_asked(variant: Variant, specs: list[GraphSpec]) -> None:
    """A variant must not be called after a precision or a format that none of its graphs has."""
    own = PRECISIONS[variant.precision]
    if own.roles and all(spec.precision != own.name for spec in specs):
        raise BuildError(
            f"`precision: {own.name}` quantizes the UNet, and this variant would have nothing "
            f"in {own.name}. To quantize another component, name it in `precisions`."
        )
    if own.fallback and all(spec.precision != own.name for spec in specs):
        raise BuildError(
            f"`precision: {own.name}` is for transformers, T5 and Qwen3, and for UNets as OpenVINO IR. "
            f"This variant would have nothing in {own.name}. Use {own.fallback}."
        )
    if variant.weights and not any(spec.weights for spec in specs):
        raise BuildError(
            "`weights` reaches none of this variant's components. Name those that it is for, as in "
            f"`weights: {{{recipe_name(specs[0].component)}: int8}}`."
        )


def with_narrower_decoder(variant: Variant) -> Variant | None:
    """The same with a decoder in bf16, for IR that trades accuracy for speed and names no decoder."""
    is_open = variant.format == "openvino" and _DECODER not in variant.precisions and not variant.weights
    if not is_open or variant.precision not in ("bf16", "int8"):
        return None
    return variant.model_copy(update={"precisions": variant.precisions | {_DECODER: "bf16"}})


def graph_spec(checkpoint: Checkpoint, variant: Variant, component: str) -> GraphSpec:
    """Holds little that the graph does not depend on, so that templates are shared widely."""
    network, role = checkpoint.networks[network_of(component)], role_of(component)
    assert role is not None
    own, for_ir = PRECISIONS[variant.precision], variant.format == "openvino"
    weights = variant.weights_of(component, is_language_model=network.class_name in (T5, *QWEN3))
    spec = GraphSpec(
        component=component,
        role=role,
        class_name=network.class_name,
        config=_without_bookkeeping(network.config),
        geometry=checkpoint.geometry,
        precision=_precision(variant, component, network.class_name),
        io_precision="fp32" if variant.fp32_io or for_ir else own.ports or own.arithmetic,
        target=variant.target,
        opset=variant.opset,
        size=None if role == "text_encoder" else variant.size,
        batch=variant.batch,
        keep_fp32=variant.modules_in_fp32(component),
        weights=weights,
        rounds_activations=bool(weights) and variant.rounds_activations,
        int64_inputs=_takes_int64(checkpoint, variant, role),
        for_ir=for_ir,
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
