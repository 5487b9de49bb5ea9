"""diffusers' own pipelines, put together from an artifact's small files and its components."""

import functools
import inspect
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import transformers
from pydantic import ValidationError

from publisher import schedulers
from publisher.artifact.manifest import Manifest
from publisher.artifact.tasks import has_transformer, pipelines_for
from publisher.checkpoint import SAMPLING_FILE, SCHEDULER_FILE
from publisher.errors import PublisherError
from publisher.families.components import TOKENIZER_OF, control_component, network_of, role_of, slot_of
from publisher.families.family import Task
from publisher.families.known import FAMILIES
from publisher.families.slots import SAFETY_CHECKER, VAE
from publisher.networks.graph_module import MASKED_ENCODER
from publisher.networks.kinds import kind_of
from publisher.recipe.spec import Sampling, few_step_sampling
from publisher.runtime.cut_prompts import encode_cut_prompts, note_cuts, quiet_libraries
from publisher.runtime.graph_runner import GraphRunner
from publisher.runtime.models import Model
from publisher.runtime.picture_sizes import require_drawable
from publisher.runtime.pipeline_parts import denoiser_of, matches_flow
from publisher.runtime.prompts import embed_prompts, with_further_vectors
from publisher.runtime.scheduling import make_scheduler, start_at_first_step
from publisher.runtime.tokenizers import load_tokenizer

_INDEX_FLAGS = ("force_zeros_for_empty_prompt", "requires_aesthetics_score", "is_distilled")


@dataclass(frozen=True)
class Choices:
    """What a caller changes for all calls of a pipeline. `scheduler` is a short name."""

    scheduler: str | None = None
    spacing: str | None = None
    sigmas: str | None = None
    weighted: bool = False


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def diffusers_class(manifest: Manifest, task: Task, *, controlled: bool = False) -> Any:
    pipelines = pipelines_for(manifest)
    assert pipelines is not None
    # The import warns that torchvision is absent, which nothing here uses.
    with quiet_libraries():
        return getattr(diffusers, (pipelines.controlled if controlled else pipelines.by_task)[task])


def fewest_steps(pipeline: Any, strength: float | None = None) -> int:
    """A picture to start from skips the first steps, and one must be left."""
    parameter = inspect.signature(pipeline.__call__).parameters.get("strength")
    return math.ceil(1 / (strength or (parameter.default if parameter else 1)))


def long_prompt_length(manifest: Manifest) -> int | None:
    """The tokens that the model's family gives T5 or Qwen3, if it has one."""
    family = FAMILIES.get(manifest.family or "")
    return (family and family.long_prompt_length) or None


def own_arguments(pipeline: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call that the model's sampling settings supply, where the caller gives none."""
    sampling: Sampling = getattr(pipeline, "sampling", Sampling())
    parameters = inspect.signature(pipeline.__call__).parameters
    own: dict[str, Any] = {
        "guidance_scale": sampling.guidance,
        "max_sequence_length": getattr(pipeline, "prompt_length", None),
    }
    if given.get("negative_prompt_embeds") is None:
        own["negative_prompt"] = sampling.negative_prompt
    if sampling.size and given.get("image") is None and not any(map(given.get, ("width", "height"))):
        own["width"], own["height"] = sampling.size
    if sampling.steps:
        own["num_inference_steps"] = max(sampling.steps, fewest_steps(pipeline, given.get("strength")))
    lacking = [name for name in parameters if given.get(name) is None]
    return {name: value for name, value in own.items() if name in lacking and value is not None}


@functools.cache
def with_own_settings(base: Any) -> Any:
    """A subclass of diffusers' pipeline, with our handling of prompts and the defaults in `sampling`."""

    @functools.wraps(base.__call__)
    def __call__(self: Any, *arguments: Any, **named: Any) -> Any:
        positional = inspect.signature(base.__call__).bind_partial(self, *arguments).arguments
        del positional["self"]
        given = dict(**positional, **named)
        given |= own_arguments(self, given)
        if matches_flow(self):
            require_drawable(self, given.get("width"), given.get("height"))
        return base.__call__(self, **given)

    # InstructPix2Pix's pipeline has only the private one.
    encoding = "encode_prompt" if hasattr(base, "encode_prompt") else "_encode_prompt"
    original = getattr(base, encoding)

    @functools.wraps(original)
    def encode_prompt(self: Any, *arguments: Any, **named: Any) -> Any:
        call = inspect.signature(original).bind(self, *arguments, **named)
        call.apply_defaults()
        if matches_flow(self):
            del call.arguments["self"]
            return encode_cut_prompts(functools.partial(original, self), call.arguments)
        call.arguments |= embed_prompts(self, call.arguments, weighted=self.weighted)
        return original(*call.args, **call.kwargs)

    def prepare_extra_step_kwargs(self: Any, *arguments: Any, **named: Any) -> Any:
        # Every UNet's pipeline calls this between setting the timesteps and taking the first step.
        start_at_first_step(self.scheduler)
        return base.prepare_extra_step_kwargs(self, *arguments, **named)

    members = {
        "prepare_extra_step_kwargs": prepare_extra_step_kwargs,
        # compel asks for this. diffusers' own misses a token that has a capital.
        "_maybe_convert_prompt": lambda self, prompt, tokenizer: with_further_vectors(tokenizer, prompt),
        "__call__": __call__,
        encoding: encode_prompt,
        "sampling": Sampling(),
        "prompt_length": None,
        "weighted": False,
    }
    return type(base.__name__, (base,), members)


def _class_name(component: str, config: Mapping[str, Any]) -> str:
    """diffusers and transformers each have their own field for it."""
    slot = slot_of(component)
    assert slot is not None
    return str(config.get("_class_name") or (config.get("architectures") or slot.classes)[0])


def graph_modules(model: Model, components: Mapping[str, GraphRunner]) -> dict[str, Any]:
    """A stand-in for each network that has a graph among the components, by the network's name."""
    modules = {}
    for network in dict.fromkeys(map(network_of, components)):
        names = [name for name in components if network_of(name) == network]
        graphs = {str(role_of(name)): components[name] for name in names}
        if "text_encoder" in graphs:
            graphs[MASKED_ENCODER] = model.with_attention_mask(names[0])
        config = _read_json(model.folder / names[0] / "config.json")
        modules[network] = kind_of(_class_name(names[0], config)).stand_in(config, graphs)
    return modules


def pools_residuals(model: Model, control: str) -> bool:
    """Whether the named ControlNet averages its results over the picture, as shuffle does."""
    return bool(
        _read_json(model.folder / control_component(control) / "config.json").get("global_pool_conditions")
    )


def with_controlnets(parts: Mapping[str, Any], controls: str | Sequence[str]) -> dict[str, Any]:
    """The parts with these ControlNets as a pipeline takes them. For a list, its calls take lists too."""
    if isinstance(controls, str):
        return {**parts, "controlnet": parts[control_component(controls)]}
    return {**parts, "controlnet": [parts[control_component(name)] for name in controls]}


def construct(pipeline_class: Any, index: Mapping[str, Any], parts: Mapping[str, Any]) -> Any:
    """A pipeline of these parts, with the settings of a model_index.json. What it lacks is None."""
    parts = {
        **{flag: index[flag] for flag in _INDEX_FLAGS if flag in index},
        "requires_safety_checker": SAFETY_CHECKER.name in parts,
        **parts,
    }
    return pipeline_class(
        **{
            name: parts.get(name)
            for name, parameter in inspect.signature(pipeline_class).parameters.items()
            if name in parts or parameter.default is parameter.empty
        }
    )


def _own_sampling(model: Model, pipeline: Any) -> Sampling:
    try:
        stored = Sampling.model_validate(_read_json(model.folder / SAMPLING_FILE))
    except ValidationError as error:
        raise PublisherError(
            f"The artifact's {SAMPLING_FILE} has a wrong {error.errors()[0]['loc'][0]}."
        ) from None
    guided = bool(denoiser_of(pipeline).config.get("time_cond_proj_dim"))
    implied = few_step_sampling(type(pipeline.scheduler).__name__, guidance_is_input=guided)
    return Sampling(size=model.manifest.variant.size).over(stored.over(implied))


def assemble(
    model: Model,
    components: Mapping[str, GraphRunner],
    task: Task,
    choices: Choices,
    controls: str | Sequence[str] = (),
) -> Any:
    """diffusers' pipeline for the task and these ControlNets, from the model's files and its components."""
    folder, parts = model.folder, graph_modules(model, components)
    cuts_prompts = has_transformer(model.manifest)
    if choices.weighted and cuts_prompts:
        raise PublisherError(
            "Weights in a prompt work only with Stable Diffusion 1, 2 and XL. This model reads brackets as "
            "text: leave out --weighted, and say in words what matters."
        )
    config = _read_json(folder / SCHEDULER_FILE)
    config = schedulers.changed(config, choices.scheduler, spacing=choices.spacing, sigmas=choices.sigmas)
    parts["scheduler"] = make_scheduler(config)
    for encoder, tokenizer in TOKENIZER_OF.items():
        if encoder in parts:
            config = vars(parts[encoder].config)
            positions = kind_of(_class_name(encoder, config)).settings(config).prompt_length
            parts[tokenizer] = load_tokenizer(folder / tokenizer, positions)
            if cuts_prompts:
                note_cuts(parts[tokenizer])
    if SAFETY_CHECKER.name in parts:
        config = _read_json(folder / "feature_extractor" / "preprocessor_config.json")
        parts["feature_extractor"] = transformers.CLIPImageProcessorPil.from_dict(config)
    if controls and task == "inpainting" and parts[VAE.name].config.get("latents_mean"):
        raise PublisherError(
            "With a ControlNet, diffusers' inpainting ignores how this model normalizes its latents, and the "
            "colours would be wrong. Inpaint without it."
        )
    parts = with_controlnets(parts, controls) if controls else parts
    pipeline_class = with_own_settings(diffusers_class(model.manifest, task, controlled=bool(controls)))
    pipeline = construct(pipeline_class, _read_json(folder / "model_index.json"), parts)
    pipeline.sampling, pipeline.weighted = _own_sampling(model, pipeline), choices.weighted
    pipeline.prompt_length = long_prompt_length(model.manifest)
    return pipeline
