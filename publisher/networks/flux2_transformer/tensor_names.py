"""FLUX.2's transformer under the names of Black Forest Labs' code, and the config that a file implies."""

from publisher.checkpoint import Tensors
from publisher.networks.flux2_transformer.fields import Flux2Fields
from publisher.networks.flux_transformer.fields import PackedTransformerFields
from publisher.networks.flux_transformer.tensor_names import flux_config_of, flux_counterparts
from publisher.networks.original_names import Counterparts, listed, under_current_names
from publisher.schedulers import Config

_EMBEDDERS = {
    "time_in": "time_guidance_embed.timestep_embedder",
    "guidance_in": "time_guidance_embed.guidance_embedder",
}
_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
_DOUBLE = {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_SINGLE = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}


def counterparts(fields: PackedTransformerFields) -> Counterparts:
    modulations = listed({f"{name}.lin": f"{name}.linear" for name in _MODULATIONS})
    return flux_counterparts(fields, _EMBEDDERS, _DOUBLE, _SINGLE) | modulations


def config_of(stored: Tensors) -> Config | None:
    config, tensors = flux_config_of(stored, counterparts)
    return config if "single_stream_modulation.linear.weight" in tensors else None


def flux2_tensors(stored: Tensors, config: Config) -> Tensors:
    return under_current_names(stored, counterparts(Flux2Fields.model_construct(**config)))
