"""A pipeline that has been exported to ONNX already: its graphs, their data and its configs."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from publisher.artifact.external_data import external_locations
from publisher.cache import key_of
from publisher.checkpoint import Checkpoint, Network
from publisher.errors import SourceError
from publisher.families.components import NETWORK_OF
from publisher.families.family import TASK_BY_CHANNELS
from publisher.families.known import recognise
from publisher.families.slots import SLOTS
from publisher.recipe.spec import Recipe
from publisher.schedulers import Config
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.blueprint_reading import fit_tokenizers, read_small_files
from publisher.sources.formats.config_files import read_network_config
from publisher.sources.formats.pipeline_index import ABSENT, class_in, index_entry
from publisher.sources.locations import model_files
from publisher.sources.locations.pinning import family_place
from publisher.sources.locations.places import Place


@dataclass(frozen=True)
class ExportedGraph:
    """`data` has the file for each location of external data that the graph names.

    `last_layer_unread` is true of SDXL's first text encoder.
    """

    label: str
    model: Path
    data: dict[str, Path]
    last_layer_unread: bool


@dataclass(frozen=True, kw_only=True)
class OnnxCheckpoint(Checkpoint):
    """Its networks have configs and fingerprints; their tensors are in `graphs`."""

    graphs: dict[str, ExportedGraph]


def read_blueprint(folder: Place, family: str | None, config_folder: Place | None) -> Blueprint:
    """diffusers' own exports have no component configs, so those are borrowed, as for a single file."""
    blueprint = read_small_files(folder)
    index = blueprint.index
    for component, network in NETWORK_OF.items():
        if not model_files.graph_file(folder / component):
            # optimum lists the safety checker and exports none, and the card should say that it is gone.
            if network != "safety_checker" and network in index and network not in blueprint.configs:
                index[network] = ABSENT
            continue
        class_name = SLOTS[network].classes[0]
        index[network] = index_entry(class_name)
        own = folder / component / model_files.CONFIG
        if own.is_file():
            config = read_network_config(own, class_name)
        elif network == "safety_checker":
            config = {"model_type": "clip"}
        else:
            described = config_folder or family_place(family or _likely_family(blueprint))
            config = read_network_config(described / network / model_files.CONFIG, class_name)
        blueprint.configs[network] = config
    for half in NETWORK_OF.keys() - SLOTS.keys():
        index.pop(half, None)
    if "unet" not in blueprint.configs:
        raise SourceError(f"{folder} is an ONNX pipeline that lacks unet/model.onnx.")
    fit_tokenizers(blueprint, folder)
    return blueprint


def _likely_family(blueprint: Blueprint) -> str:
    """From the small files. The build holds the UNet's graph against the config that this leads to."""
    if class_in(blueprint.index, "tokenizer_2"):
        return "sdxl-base" if class_in(blueprint.index, "tokenizer") else "sdxl-refiner"
    padding = blueprint.tokenizers["tokenizer"].special.get("pad_token") if blueprint.tokenizers else None
    if "!" in (padding, isinstance(padding, dict) and padding.get("content")):
        return "sd21" if blueprint.scheduler.get("prediction_type") == "v_prediction" else "sd21-base"
    task = blueprint.pipelines.tasks[blueprint.index["_class_name"]]
    channels = next((count for count, its in TASK_BY_CHANNELS.items() if its == task), None)
    return recognise({"in_channels": channels}).name


def read_graphs(
    recipe: Recipe, folder: Place, network_configs: dict[str, Config]
) -> tuple[dict[str, Network], dict[str, ExportedGraph]]:
    graphs: dict[str, ExportedGraph] = {}
    fingerprints: dict[str, list[str]] = {}
    for component in recipe.components or NETWORK_OF:
        model = model_files.graph_file(folder / component)
        if model is None and recipe.components:
            raise SourceError(f"{folder} has no {component}. Remove it from `components`.")
        if model and NETWORK_OF[component] in model_files.networks_wanted(recipe):
            data = _data_files(model)
            graphs[component] = ExportedGraph(
                str(model),
                model.fetch(),
                {location: file.fetch() for location, file in data.items()},
                last_layer_unread=component == "text_encoder" and "text_encoder_2" in network_configs,
            )
            files = (model, *data.values())
            fingerprints.setdefault(NETWORK_OF[component], []).extend(file.fingerprint() for file in files)
    networks = {
        name: Network(SLOTS[name].classes[0], network_configs[name], {}, key_of(hashes))
        for name, hashes in fingerprints.items()
    }
    return networks, graphs


def _data_files(model: Place) -> dict[str, Place]:
    """Only ever files of the graph's own folder, wherever its locations point."""
    try:
        locations = sorted(external_locations(model.fetch()))
    except ValueError:
        raise SourceError(
            f"{model} is not a whole ONNX model. If it was downloaded, or is a Git LFS pointer, "
            "fetch it again."
        ) from None
    folder = model.parent
    present = {file.path.relative_to(folder.path): file for file in model_files.files_below(folder)}
    spare = [file for path, file in present.items() if path.suffix not in (".onnx", ".json", ".md", ".txt")]
    found = {}
    for location in locations:
        # Exporters have written absolute paths and backslashes, and people rename a lone data file.
        path = PurePosixPath(location.replace("\\", "/"))
        renamed = spare[0] if len(locations) == len(spare) == 1 else None
        if not (file := present.get(path) or present.get(PurePosixPath(path.name)) or renamed):
            raise SourceError(f"{model} keeps weights in {path.name}, which is missing from its folder.")
        found[location] = file
    return found
