"""The networks of a folder in diffusers layout."""

from publisher.cache import key_of
from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.sources.formats import naming
from publisher.sources.formats.config_files import Config, read_config, read_network_config
from publisher.sources.formats.pipeline_index import CLASSES
from publisher.sources.formats.weights_file import read_weights
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place


def read_network(folder: Place, name: str, class_name: str, config: Config) -> Network:
    files = model_files.weight_files(folder)
    if not files:
        found = ", ".join(child.path.name for child in folder.children()[:10])
        raise SourceError(f"{folder} has no weights in .safetensors or .bin form. It holds: {found}.")
    tensors = {key: tensor for file in files for key, tensor in read_weights(file).tensors.items()}
    if name == "vae":
        tensors = naming.vae_tensors(tensors, config)
    elif name == "safety_checker":
        tensors = naming.safety_checker_tensors(tensors)
    elif name != "unet":
        tensors = naming.for_clip_class(naming.clip_tensors(tensors), class_name)
    return Network(class_name, config, tensors, key_of([file.fingerprint() for file in files]))


def read_vae_config(folder: Place) -> Config:
    """The config of a lone VAE, or of a pipeline's."""
    folder = vae_folder(folder)
    if (class_name := read_config(folder / model_files.CONFIG).get("_class_name")) not in CLASSES["vae"]:
        raise SourceError(
            f"{folder} holds a lone {class_name or 'model of no named class'}, by its _class_name. A "
            "folder must hold a whole "
            f"pipeline (with {model_files.INDEX}) or an AutoencoderKL. A lone UNet goes under `unet` in the "
            "recipe."
        )
    return read_network_config(folder / model_files.CONFIG, "vae")


def vae_folder(folder: Place) -> Place:
    return folder / "vae" if model_files.is_pipeline(folder) else folder


def read_vae(folder: Place) -> Network:
    return read_network(vae_folder(folder), "vae", "AutoencoderKL", read_vae_config(folder))
