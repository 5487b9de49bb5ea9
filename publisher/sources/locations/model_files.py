"""Which of a location's files a build uses. This looks at names only."""

import re
from collections.abc import Collection, Iterator

from publisher.errors import SourceError
from publisher.families.components import NETWORK_OF, TOKENIZER_OF, with_role
from publisher.families.slots import CONTROLNETS, SAFETY_CHECKER, SLOTS, VAE
from publisher.recipe.spec import Recipe
from publisher.sources.locations.places import Place

INDEX = "model_index.json"
CONFIG = "config.json"
NETWORKS = tuple(SLOTS)
DENOISERS = tuple(with_role(SLOTS, "denoiser"))
TOKENIZERS = tuple(TOKENIZER_OF.values())
CARRIED = ("scheduler", *TOKENIZERS, "feature_extractor")
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin", ".gguf")

# Configs and tokenizers, with Qwen's chat template and T5's spiece.model.
_SMALL_FILES = (".json", ".txt", ".jinja", ".model")
_LIBRARY_NAMES = ("pytorch_lora_weights.", "adapter_model.", "diffusion_pytorch_model.")
_NAMELESS_FOLDER = re.compile(r"unet|transformer|snapshots|[0-9a-f]{40}")
_LICENCE = re.compile(r"(licen[cs]e([-_]model)?|notice)(\.(md|txt|rst|pdf))?", re.IGNORECASE)
_WEB_UI_CONFIG = re.compile(
    rb"^[^#\n]*(\b(parameterization|linear_start|linear_end)[\"']?:|\.VScaling\b)", re.MULTILINE
)
# The precision comes before the shard's number or after it, depending on the library's version.
_WEIGHTS = re.compile(
    r"(?P<stem>diffusion_pytorch_model|pytorch_model|model)(?P<before>\.(?:fp16|bf16))?"
    r"(?:-\d{5}-of-(?P<shards>\d{5}))?(?P<after>\.(?:fp16|bf16))?\.(?P<format>safetensors|bin)"
)


def networks_wanted(recipe: Recipe) -> set[str]:
    """The source's networks that the recipe builds."""
    wanted = {network for name, network in NETWORK_OF.items() if name in (recipe.components or NETWORK_OF)}
    return wanted if recipe.safety_checker else wanted - {SAFETY_CHECKER.name}


def is_pipeline(place: Place) -> bool:
    return (place / INDEX).is_file()


def find_model(place: Place) -> Place:
    """A pipeline's folder, a model's folder or one weights file: the thing that a location stands for."""
    if place.is_file():
        return place.parent if place.path.name == INDEX else place
    if is_pipeline(place) or ((place / CONFIG).is_file() and weight_files(place)):
        return place
    children = place.children()
    files = [child for child in children if child.path.suffix.lower() in WEIGHT_SUFFIXES]
    if len({file.path.stem for file in files}) == 1:
        return min(files, key=lambda file: WEIGHT_SUFFIXES.index(file.path.suffix.lower()))
    if choices := [child.path.name for child in children if child in files or is_pipeline(child)]:
        raise SourceError(
            f"{place} has no {INDEX}. Name one of these in `file` (or `path`): {', '.join(choices[:20])}."
        )
    if children:
        raise SourceError(f"{place} holds no model: it has neither {INDEX} nor a weights file.")
    near = [child.path.name for child in place.parent.children()] if place.path.parts else []
    raise SourceError(
        f"{place} is missing or empty." + (f" Beside it: {', '.join(near[:20])}." if near else "")
    )


def weight_files(folder: Place) -> list[Place]:
    """The best set in a model's folder: full precision before half, then safetensors before pickles."""
    sets: dict[tuple[int, bool, bool, int], list[Place]] = {}
    for file in folder.children():
        if match := _WEIGHTS.fullmatch(file.path.name):
            precision = (None, ".fp16", ".bf16").index(match["before"] or match["after"])
            shards = int(match["shards"] or 0)
            # Given both, diffusers loads the shards and transformers the whole file.
            passed_over = bool(shards) != match["stem"].startswith("diffusion")
            sets.setdefault((precision, match["format"] == "bin", passed_over, shards), []).append(file)
    if not sets:
        return []
    best = min(sets)
    *kind, shards = best
    if sum(list(key[:-1]) == kind for key in sets) > 1:
        raise SourceError(f"{folder} holds shards from more than one save. Delete the stale ones.")
    if shards and len(sets[best]) != shards:
        raise SourceError(f"{folder} has {len(sets[best])} of {shards} shards. Copy or download it again.")
    return sets[best][: shards or 1]


def graph_file(folder: Place) -> Place | None:
    graphs = [file for file in folder.children() if file.path.suffix == ".onnx" and file.is_file()]
    usual = folder / "model.onnx"
    if len(graphs) > 1 and usual not in graphs:
        raise SourceError(f"{folder} holds several graphs. Name the one to use model.onnx.")
    return usual if usual in graphs else next(iter(graphs), None)


def is_export(pipeline: Place) -> bool:
    """Some repositories hold ONNX graphs beside the torch weights, which are the better source."""
    has_weights = any(weight_files(pipeline / name) for name in DENOISERS)
    return not has_weights and any(graph_file(pipeline / name) for name in NETWORK_OF)


def files_below(folder: Place, depth: int = 3) -> list[Place]:
    files = []
    for child in folder.children() if depth else ():
        files += [child] if child.is_file() else files_below(child, depth - 1)
    return files


def licence_files(folder: Place) -> list[Place]:
    return [file for file in folder.children() if _LICENCE.fullmatch(file.path.name) and file.is_file()]


def own_names(place: Place) -> list[str]:
    """A file's names: also behind its links, and its folder's where its own says nothing."""
    names = [alias.path.name for alias in place.aliases() if alias.path.name]
    if place.is_file() and not place.path.name.startswith(_LIBRARY_NAMES):
        return names
    folders = (folder.name for folder in (place, *place.enclosing()) if not folder.is_file())
    named = next((name for name in folders if not _NAMELESS_FOLDER.fullmatch(name)), "")
    # The Hub's client keeps a repository as models--OWNER--NAME.
    return list(dict.fromkeys([*names, place.store.name, re.sub(r"^models--.*--", "", named)]))


def pipeline_around(place: Place) -> Place | None:
    """The pipeline whose denoiser's folder this is, or lies in."""
    folder = place.parent if place.is_file() else place
    around = next(folder.enclosing(), None) if folder.name in DENOISERS else None
    return around if around and is_pipeline(around) else None


def _beside(file: Place, *endings: str) -> Iterator[Place]:
    """The files named as this one but for their ending, beside it or beside what it links to."""
    for alias in file.aliases():
        candidates = (alias.parent / f"{alias.path.stem}{ending}" for ending in endings)
        yield from (other for other in candidates if other != alias and other.is_file())


def web_ui_config(file: Place) -> Place | None:
    """The YAML of the same name that web UIs read with a checkpoint. A recipe of that name is not one."""
    configs = _beside(file, ".yaml", ".yml")
    return next((config for config in configs if _WEB_UI_CONFIG.search(config.read_bytes())), None)


def web_ui_vae(file: Place) -> Place | None:
    """The VAE of the same name that web UIs use with a checkpoint."""
    return next(_beside(file, ".vae.safetensors", ".vae.pt", ".vae.ckpt"), None)


def model_config(file: Place, stems: tuple[str, ...] = ("diffusion_pytorch_model.",)) -> Place | None:
    """The config that a library saved beside a network's weights, to which it gives one of these names."""
    configs = (alias.parent / CONFIG for alias in file.aliases() if alias.path.name.startswith(stems))
    return next(filter(Place.is_file, configs), None)


def text_encoder_config(file: Place) -> Place | None:
    return model_config(file, ("model.", "pytorch_model."))


def adapter_config(file: Place) -> Place | None:
    """The settings that PEFT saves beside an adapter. A renamed adapter owns them if no other does."""
    for alias in file.aliases():
        config = alias.parent / "adapter_config.json"
        owners = (alias.parent / f"adapter_model{suffix}" for suffix in WEIGHT_SUFFIXES)
        if config.is_file() and (alias.path.stem == "adapter_model" or not any(map(Place.is_file, owners))):
            return config
    return None


def files_used(place: Place, networks: Collection[str]) -> list[Place]:
    """All that can affect a build from a settled place, given the networks whose weights it takes."""
    around = pipeline_around(place) if {*DENOISERS} & {*networks} else None
    described = files_used(around, ()) if around else []
    if place.is_file():
        vae = web_ui_vae(place) if VAE.name in networks else None
        config = model_config(place) if {*DENOISERS, CONTROLNETS.name} & {*networks} else None
        if networks and {*networks} <= TOKENIZER_OF.keys():
            config = text_encoder_config(place)
        return list(
            filter(None, [place, web_ui_config(place), vae, config, adapter_config(place), *described])
        )
    if not is_pipeline(place):
        return [place / CONFIG, *weight_files(place), *licence_files(place), *described]
    files = [place / INDEX, *licence_files(place)]
    for name in (*NETWORKS, *CARRIED):
        files += [file for file in (place / name).children() if file.path.suffix in _SMALL_FILES]
        files += weight_files(place / name) if name in networks else []
    for component, network in NETWORK_OF.items() if is_export(place) else ():
        files += files_below(place / component) if network in networks else [place / component / CONFIG]
    return [file for file in files if file.is_file()]
