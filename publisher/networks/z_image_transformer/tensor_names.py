"""Z-Image's transformer under the names that ComfyUI's files have, and the config that a file implies."""

from publisher.checkpoint import Tensors
from publisher.networks.original_names import Counterparts, block_count, listed, under_current_names
from publisher.networks.tensor_views import reshaped, size_of
from publisher.networks.z_image_transformer.fields import ZImageFields
from publisher.schedulers import Config

# diffusers keeps these for each size of patch, and there is one.
_ENDS = {
    "x_embedder": "all_x_embedder.2-1",
    "final_layer.linear": "all_final_layer.2-1.linear",
    "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
}
_ATTENTION = {"qkv": "to_q to_k to_v", "q_norm": "norm_q", "k_norm": "norm_k", "out": "to_out.0"}
_PAD_TOKENS = ("x_pad_token", "cap_pad_token")


def counterparts(fields: ZImageFields) -> Counterparts:
    table, refiners = listed(_ENDS), fields.n_refiner_layers
    for blocks, count in (
        ("layers", fields.n_layers),
        ("noise_refiner", refiners),
        ("context_refiner", refiners),
    ):
        for at in range(count):
            table |= listed(_ATTENTION, *[f"{blocks}.{at}.attention."] * 2)
    return table


def z_image_tensors(stored: Tensors, config: Config) -> Tensors:
    tensors = under_current_names(stored, counterparts(ZImageFields.model_construct(**config)))
    # ComfyUI saves a norm that nothing uses.
    tensors.pop("norm_final.weight", None)
    for name in _PAD_TOKENS:
        # GGUF drops a leading axis of size 1.
        if name in tensors and len(tensors[name].shape) == 1:
            tensors[name] = reshaped(tensors[name], (1, *tensors[name].shape))
    return tensors


def config_of(stored: Tensors) -> Config | None:
    if not all(name in stored for name in _PAD_TOKENS):
        return None
    return {
        "n_layers": block_count(stored, "layers"),
        "n_refiner_layers": block_count(stored, "noise_refiner"),
        "cap_feat_dim": size_of(stored, "cap_embedder.1.weight", 1),
        "siglip_feat_dim": size_of(stored, "siglip_embedder.1.weight", 1),
    }
