"""The networks of a folder in diffusers layout."""

import re

from publisher.cache import key_of
from publisher.checkpoint import Network
from publisher.errors import SourceError
from publisher.families.slots import VAE
from publisher.networks.kinds import kind_of
from publisher.schedulers import Config
from publisher.sources.formats.config_files import read_config, read_network_config
from publisher.sources.formats.weights_file import read_weights
from publisher.sources.locations import model_files
from publisher.sources.locations.places import Place


def read_network(
    folder: Place,
    class_name: str,
    config: Config,
    may_be_zero: re.Pattern[str] | None = None,
    *,
    notes: list[str] | None = None,
) -> Network:
    """`may_be_zero` matches the weights that may be all zeros. `notes` gains what the card should say."""
    files = model_files.weight_files(folder)
    if not files:
        found = ", ".join(child.path.name for child in folder.children()[:10])
        raise SourceError(f"{folder} has no weights in .safetensors or .bin form. It holds: {found}.")
    contents = [read_weights(file, may_be_zero) for file in files]
    stored = {key: tensor for each in contents for key, tensor in each.tensors.items()}
    if notes is not None:
        # One shard speaks for all.
        notes += [f"{folder.name}/{note}" for each in contents for note in each.notes][:1]
    tensors = kind_of(class_name).rename(stored, config, class_name)
    return Network(class_name, config, tensors, key_of([file.fingerprint() for file in files]))


def slot_folder(folder: Place, slot: str) -> Place:
    """A network's own folder, given that or its pipeline's."""
    return folder / slot if model_files.is_pipeline(folder) else folder


def read_vae_config(folder: Place) -> Config:
    """The config of a lone VAE, or of a pipeline's. Its `_class_name` is one that a VAE may have."""
    folder = slot_folder(folder, VAE.name)
    class_name = read_config(folder / model_files.CONFIG).get("_class_name")
    if class_name not in VAE.classes:
        raise SourceError(
            f"{folder} holds a lone {class_name or 'model of no named class'}, by its _class_name. A folder "
            f"must hold a whole pipeline (with {model_files.INDEX}) or an {' or '.join(VAE.classes)}. "
            "In the recipe, a lone UNet goes under `unet`, a ControlNet under `controlnets`, and a "
            "transformer or a text encoder likewise under its own name."
        )
    return read_network_config(folder / model_files.CONFIG, class_name)


def read_vae(folder: Place) -> Network:
    config = read_vae_config(folder)
    return read_network(slot_folder(folder, VAE.name), config["_class_name"], config)
