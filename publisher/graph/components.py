"""Each component's inputs and outputs, named as optimum's and diffusers' ONNX pipelines need them."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from publisher.graph import clip
from publisher.graph.emitter import FP16, FP32, Dim, Size, onnx_shape
from publisher.graph.rescaling import shrink_residual_stream, widen_encoder_attention
from publisher.graph.traced import Traced
from publisher.graph.tracer import Tracer


def _io_dtype(tracer: Tracer) -> ir.DataType:
    return FP16 if tracer.spec.io_precision == "fp16" else FP32


def _input(tracer: Tracer, name: str, *shape: Size, dtype: ir.DataType | None = None) -> Traced:
    value = ir.val(name, dtype or _io_dtype(tracer))
    tracer.graph.inputs.append(value)
    return tracer.wrap(value, shape)


def _outputs(tracer: Tracer, outputs: dict[str, Traced], sides: tuple[Size, Size] | None = None) -> None:
    """`sides` names an image's height and width by the inputs', which is how optimum sizes its buffers."""
    for name, traced in outputs.items():
        if traced.dtype.is_floating_point():
            traced = traced.cast(_io_dtype(tracer))
        value = traced.laid_out()
        value.name = name
        if sides and tracer.spec.size is None:
            value.shape = onnx_shape((*traced.shape[:2], *sides))
        tracer.graph.outputs.append(value)


def _batch(tracer: Tracer, per_image: int = 1) -> Size:
    return tracer.spec.batch * per_image if tracer.spec.batch else Dim("batch_size")


def _prompt_length(tracer: Tracer) -> Size:
    return tracer.spec.prompt_length if tracer.spec.batch else Dim("sequence_length")


def _sides(tracer: Tracer, prefix: str, divisor: int) -> tuple[Size, Size]:
    if tracer.spec.size is None:
        return Dim(f"{prefix}height"), Dim(f"{prefix}width")
    width, height = tracer.spec.size
    return height // divisor, width // divisor


def text_encoder(tracer: Tracer, module: Any) -> None:
    ids = _input(tracer, "input_ids", _batch(tracer), _prompt_length(tracer), dtype=ir.DataType.INT32)
    _outputs(tracer, clip.text_encoder(tracer, module, ids))


def unet(tracer: Tracer, module: Any) -> None:
    config = module.config
    # Guidance runs each image twice, unless it is distilled into the model.
    batch = _batch(tracer, 1 if config.time_cond_proj_dim else 2)
    sides = _sides(tracer, "", tracer.spec.scale)
    context = config.cross_attention_dim
    sample = _input(tracer, "sample", batch, config.in_channels, *sides)
    timestep = _input(tracer, "timestep", 1 if tracer.spec.batch else Dim("steps"), dtype=FP32)
    context_width = context if isinstance(context, int) else context[0]
    states = _input(tracer, "encoder_hidden_states", batch, _prompt_length(tracer), context_width)
    extras: dict[str, Any] = {}
    if config.addition_embed_type:
        pooled = tracer.spec.pooled_width
        count = (config.projection_class_embeddings_input_dim - pooled) // config.addition_time_embed_dim
        extras["added_cond_kwargs"] = {
            "text_embeds": _input(tracer, "text_embeds", batch, pooled),
            "time_ids": _input(tracer, "time_ids", batch, count),
        }
    if config.time_cond_proj_dim:
        extras["timestep_cond"] = _input(tracer, "timestep_cond", batch, config.time_cond_proj_dim)

    each = tracer.wrap(
        tracer.op("Expand", timestep.value, tracer.shape_tensor(sample.shape[:1])), sample.shape[:1]
    )
    # The original would take anything that is not a torch.Tensor for a Python number.
    module.get_time_embed = lambda sample, timestep: module.time_proj(timestep)
    (predicted,) = module(sample, each, states, return_dict=False, **extras)
    _outputs(tracer, {"out_sample": predicted}, sides)


def vae_encoder(tracer: Tracer, module: Any) -> None:
    shrink_residual_stream(tracer, module.encoder)
    widen_encoder_attention(tracer, module.encoder)
    sides = _sides(tracer, "sample_", 1)
    parameters = module.encoder(_input(tracer, "sample", _batch(tracer), module.config.in_channels, *sides))
    if module.quant_conv is not None:
        parameters = module.quant_conv(parameters)
    mean, _ = parameters.chunk(2, dim=1)
    height, width = (Dim(f"{side} / {tracer.spec.scale}") for side in sides)
    _outputs(tracer, {"latent_sample": mean, "latent_parameters": parameters}, (height, width))


def vae_decoder(tracer: Tracer, module: Any) -> None:
    shrink_residual_stream(tracer, module.decoder)
    sides = _sides(tracer, "latent_", tracer.spec.scale)
    latents = _input(tracer, "latent_sample", _batch(tracer), module.config.latent_channels, *sides)
    if module.post_quant_conv is not None:
        latents = module.post_quant_conv(latents)
    height, width = (Dim(f"{side} * {tracer.spec.scale}") for side in sides)
    _outputs(tracer, {"sample": module.decoder(latents)}, (height, width))


def safety_checker(tracer: Tracer, module: Any) -> None:
    side = module.config.vision_config.image_size
    clip_input = _input(tracer, "clip_input", _batch(tracer), 3, side, side)
    images = _input(tracer, "images", _batch(tracer), *_sides(tracer, "", 1), 3)
    _outputs(tracer, clip.safety_checker(tracer, module, clip_input, images))


COMPONENTS: dict[str, Callable[[Tracer, Any], None]] = {
    "text_encoder": text_encoder,
    "text_encoder_2": text_encoder,
    "unet": unet,
    "vae_encoder": vae_encoder,
    "vae_decoder": vae_decoder,
    "safety_checker": safety_checker,
}
