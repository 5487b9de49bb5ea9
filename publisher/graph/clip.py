"""CLIP's text model and the safety checker, around transformers' own encoder layers."""

from typing import Any

import onnx_ir as ir

from publisher.graph.emitter import FP32, INT64
from publisher.graph.traced import CHANNELS_LAST, Traced, concatenate
from publisher.graph.tracer import Tracer

# Old configs give this id for the end of a prompt; its real token is then the one with the highest id.
LEGACY_END_TOKEN = 2
SPECIAL_CARE_MARGIN = 0.01


def _parameter(tracer: Tracer, parameter: Any, dtype: ir.DataType, *shape: int) -> Traced:
    weight = tracer.weights[parameter].reshape(*shape)
    return tracer.wrap(tracer.weight(weight, dtype), weight.shape)


def _embed_text(tracer: Tracer, embeddings: Any, ids: Traced) -> Traced:
    longest, width = embeddings.position_embedding.weight.shape
    with tracer.inside(embeddings):
        table = tracer.parameter(embeddings.token_embedding.weight, tracer.dtype)
        tokens = tracer.wrap(tracer.op("Gather", table, ids.value), (*ids.shape, width))
        positions = _parameter(tracer, embeddings.position_embedding.weight, tracer.dtype, 1, longest, width)
        if (length := ids.shape[1]) != longest:
            used = tracer.op(
                "Slice", positions.value, tracer.ints(0), tracer.shape_tensor([length]), tracer.ints(1)
            )
            positions = tracer.wrap(used, (1, length, width))
        return tokens + positions


def _at_end_of_prompt(tracer: Tracer, states: Traced, ids: Traced, end_token: int) -> Traced:
    marks = ids.value
    if end_token != LEGACY_END_TOKEN:
        marks = tracer.op(
            "Equal", marks, tracer.scalar(end_token, marks), dtype=ir.DataType.BOOL, shape=ids.shape
        )
    # GPU providers have no ArgMax for integers.
    position = tracer.op("ArgMax", tracer.cast(marks, FP32), axis=1, dtype=INT64)
    return tracer.wrap(tracer.op("GatherND", states.value, position, batch_dims=1), states.shape[::2])


def text_encoder(tracer: Tracer, module: Any, input_ids: Traced) -> dict[str, Traced]:
    model = getattr(module, "text_model", module)
    states = [_embed_text(tracer, model.embeddings, input_ids)]
    for layer in model.encoder.layers:
        states.append(layer(states[-1], None, is_causal=True))
    last = model.final_layer_norm(states[-1])
    pooled = _at_end_of_prompt(tracer, last, input_ids, model.eos_token_id)
    if model is module:
        outputs = {"last_hidden_state": last, "pooler_output": pooled}
    else:
        outputs = {"text_embeds": module.text_projection(pooled), "last_hidden_state": last}
    if tracer.spec.hidden_states:
        outputs |= {f"hidden_states.{depth}": state for depth, state in enumerate(states)}
    return outputs


def _embed_image(tracer: Tracer, vision: Any, pixels: Traced) -> Traced:
    embeddings, batch = vision.embeddings, pixels.shape[0]
    width = embeddings.embed_dim
    with tracer.inside(embeddings):
        patches = embeddings.patch_embedding(pixels).permute(*CHANNELS_LAST)
        patches = patches.reshape(batch, embeddings.num_patches, width)
        first = _parameter(tracer, embeddings.class_embedding, patches.dtype, 1, 1, width)
        first = tracer.wrap(
            tracer.op("Expand", first.value, tracer.shape_tensor([batch, 1, 1])), (batch, 1, width)
        )
        positions = _parameter(tracer, embeddings.position_embedding.weight, patches.dtype, 1, -1, width)
        states = vision.pre_layrnorm(concatenate([first, patches], dim=1) + positions)
    for layer in vision.encoder.layers:
        states = layer(states, None)
    pooled = tracer.wrap(tracer.op("Gather", states.value, tracer.ints(0), axis=1), (batch, 1, width))
    return vision.post_layernorm(pooled.reshape(batch, width))  # type: ignore[no-any-return]


def _margins(tracer: Tracer, embeds: Traced, concepts: Any, thresholds: Any) -> Traced:
    """By how much each image's cosine similarity to each concept passes the concept's threshold."""

    def unit(rows: ir.Value) -> ir.Value:
        return tracer.elementwise("Div", rows, tracer.reduce("ReduceL2", rows))

    columns = tracer.transpose(unit(tracer.parameter(concepts, FP32)), 1, 0)
    similarity = tracer.wrap(
        tracer.op("MatMul", unit(embeds.value), columns), (embeds.shape[0], len(concepts))
    )
    return similarity - _parameter(tracer, thresholds, FP32, 1, -1)


def _any_positive(tracer: Tracer, margins: Traced) -> Traced:
    largest = tracer.reduce("ReduceMax", margins.value)
    flags = tracer.op("Greater", largest, tracer.scalar(0, largest), dtype=ir.DataType.BOOL)
    return tracer.wrap(flags, (margins.shape[0], 1))


def safety_checker(tracer: Tracer, module: Any, clip_input: Traced, images: Traced) -> dict[str, Traced]:
    embeds = module.visual_projection(_embed_image(tracer, module.vision_model, clip_input)).cast(FP32)
    special = _margins(tracer, embeds, module.special_care_embeds, module.special_care_embeds_weights)
    concepts = _margins(tracer, embeds, module.concept_embeds, module.concept_embeds_weights)
    # The outputs are only flags, which would hide most wrong weights; the checks read these by name.
    embeds.value.name, special.value.name, concepts.value.name = (
        "image_embeds",
        "special_margins",
        "concept_margins",
    )

    stricter = _any_positive(tracer, special).cast(FP32) * SPECIAL_CARE_MARGIN
    flagged, batch = _any_positive(tracer, concepts + stricter), images.shape[0]
    black = tracer.scalar(0, images.value)
    shown = tracer.op("Where", flagged.reshape(batch, 1, 1, 1).value, black, images.value, dtype=images.dtype)
    return {"out_images": tracer.wrap(shown, images.shape), "has_nsfw_concepts": flagged.reshape(batch)}
