"""A pipeline that has been exported to ONNX already: its graphs, their data and its configs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from publisher.artifact.external_data import external_locations
from publisher.cache import key_of
from publisher.checkpoint import Checkpoint, Network
from publisher.errors import SourceError
from publisher.families.components import NETWORK_OF, with_role
from publisher.families.family import TASK_BY_CHANNELS
from publisher.families.known import recognise
from publisher.families.slots import SAFETY_CHECKER, SLOTS, TEXT_ENCODER
from publisher.recipe.spec import Recipe
from publisher.sources.formats.blueprint import Blueprint
from publisher.sources.formats.blueprint_reading import fit_tokenizers, read_small_files
from publisher.sources.formats.config_files import read_network_config
from publisher.sources.formats.pipeline_index import ABSENT, class_in, index_entry
from publisher.sources.locations import model_files
from publisher.sources.locations.pinning import family_place, source_networks
from publisher.sources.locations.places import Place


@dataclass(frozen=True)
class ExportedGraph:
    """The files of one graph. `data` has the file for each location of external data that it names.

    `last_layer_unread` is true of SDXL's first text encoder.
    """

    label: str
    model: Path
    data: dict[str, Path]
    last_layer_unread: bool
    fingerprint: str


class UnrecognisedExport(SourceError):
    """An export's weights cannot be read back as a checkpoint's.

    The message is a clause that says why. It goes on the card, so it holds no path.
    """


@dataclass(frozen=True, kw_only=True)
class OnnxCheckpoint(Checkpoint):
    """An export that is repacked. Its networks have no tensors; `obstacle` says why they cannot be read."""

    graphs: dict[str, ExportedGraph]
    obstacle: str

    @property
    def advice(self) -> str:
        """The end of a message that refuses what only a checkpoint can do."""
        return advice_on(self.obstacle)


def advice_on(obstacle: str) -> str:
    return (
        f"The export's weights cannot be read back, because {obstacle}. "
        "Build from the checkpoint that it was made from."
    )


def read_blueprint(folder: Place, family: str | None, config_folder: Place | None) -> Blueprint:
    """Read the small files. diffusers' own exports have no component configs, so those are borrowed."""
    blueprint = read_small_files(folder)
    index, lender = blueprint.index, config_folder
    if blueprint.pipelines.matches_flow:
        raise SourceError(
            f"{folder} is an ONNX export of a {index['_class_name']}. Only exports that have a UNet can be "
            "a source. Build from the checkpoint that it was made from."
        )
    for component, network in NETWORK_OF.items():
        if network not in blueprint.pipelines.classes or not model_files.graph_file(folder / component):
            # optimum lists the safety checker and exports none, and the card should say that it is gone.
            if network != SAFETY_CHECKER.name and network in index and network not in blueprint.configs:
                index[network] = ABSENT
            continue
        own, classes = folder / component / model_files.CONFIG, blueprint.pipelines.classes[network]
        stated = own.read_json().get("_class_name") if own.is_file() else None
        class_name = stated if stated in classes else classes[0]
        index[network] = index_entry(class_name)
        if own.is_file():
            config = read_network_config(own, class_name)
        elif network == SAFETY_CHECKER.name and not (
            lender and (lender / network / model_files.CONFIG).is_file()
        ):
            # It can be repacked without one.
            config = {"model_type": "clip"}
        else:
            lender = lender or family_place(family or _likely_family(blueprint))
            config = read_network_config(lender / network / model_files.CONFIG, class_name)
        blueprint.configs[network] = config
    for half in NETWORK_OF.keys() - SLOTS.keys():
        index.pop(half, None)
    if not with_role(blueprint.configs, "denoiser"):
        raise SourceError(f"{folder} is an ONNX pipeline that lacks unet/model.onnx.")
    fit_tokenizers(blueprint, folder)
    return blueprint


def _likely_family(blueprint: Blueprint) -> str:
    """Guess the family from the small files. The build holds each graph against the config that it gets."""
    if class_in(blueprint.index, "tokenizer_2"):
        return "sdxl-base" if class_in(blueprint.index, "tokenizer") else "sdxl-refiner"
    padding = blueprint.tokenizers["tokenizer"].special.get("pad_token") if blueprint.tokenizers else None
    if "!" in (padding, isinstance(padding, dict) and padding.get("content")):
        return "sd21" if blueprint.scheduler.get("prediction_type") == "v_prediction" else "sd21-base"
    task = blueprint.pipelines.tasks[blueprint.index["_class_name"]]
    channels = next((count for count, its in TASK_BY_CHANNELS.items() if its == task), None)
    return recognise({"in_channels": channels}).name


def find_graphs(recipe: Recipe, folder: Place, blueprint: Blueprint) -> dict[str, ExportedGraph]:
    """Fetch the graphs that the recipe builds and does not replace, and give them by component."""
    graphs = {}
    for component, network in NETWORK_OF.items():
        if network not in source_networks(recipe) or component not in (recipe.components or NETWORK_OF):
            continue
        model = model_files.graph_file(folder / component)
        if model is None and recipe.components:
            raise SourceError(f"{folder} has no {component}. Remove it from `components`.")
        if model:
            data = _data_files(model)
            graphs[component] = ExportedGraph(
                str(model),
                model.fetch(),
                {location: file.fetch() for location, file in data.items()},
                last_layer_unread=network == TEXT_ENCODER.name and blueprint.pipelines.reads_hidden_states,
                fingerprint=key_of([file.fingerprint() for file in (model, *data.values())]),
            )
    return graphs


def weightless_networks(blueprint: Blueprint, graphs: Mapping[str, ExportedGraph]) -> dict[str, Network]:
    """The networks that the graphs were made from, without their tensors."""
    networks = {}
    for name in dict.fromkeys(NETWORK_OF[component] for component in graphs):
        own = {role: each for role, each in SLOTS[name].components.items() if each in NETWORK_OF}
        networks[name] = Network(
            blueprint.class_of(name),
            blueprint.configs[name],
            {},
            key_of({each: graphs[each].fingerprint for each in own.values() if each in graphs}),
            lacks=tuple(role for role, each in own.items() if each not in graphs),
        )
    return networks


def _data_files(model: Place) -> dict[str, Place]:
    """Find the graph's data files: only ever in its own folder, wherever its locations point."""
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
