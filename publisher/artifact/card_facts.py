"""What a card says about one artifact, worked out from its manifest."""

from functools import cached_property
from typing import Any

from publisher.artifact.card_markdown import TEMPLATES, Markdown, code, link, text
from publisher.artifact.equal_files import distinct_size
from publisher.artifact.manifest import GRAPH_FILES, CheckResult, Manifest, Origin, Port
from publisher.artifact.summary import STAND_IN, Summary, describe_precision, weights_of
from publisher.artifact.tasks import own_task, pipelines_for, task_obstacle
from publisher.artifact.terms import Terms, license_name_of, origins_of
from publisher.families.components import control_names, with_role
from publisher.families.family import Family
from publisher.families.known import FAMILIES, PIPELINES
from publisher.recipe.vocabulary import LICENSES
from publisher.targets.providers import TARGETS
from publisher.targets.target import LARGEST_FREE_SIDE, Target

_HUB = "https://huggingface.co"
_RESTRICTIONS_START = "You agree not to use the Model"
# The size of a dimension in the plain onnxruntime snippet; any other that is free gets 64.
_EXAMPLE_DIMENSIONS = {"batch_size": 1, "sequence_length": 77}
# What OpenVINO GenAI 2026.5 has.
_GENAI_SCHEDULERS = ("ddim", "euler", "euler-a", "lcm", "pndm")
_GENAI_PIPELINES = tuple(
    f"{name}Pipeline"
    for name in ("StableDiffusion", "StableDiffusionXL", "StableDiffusion3", "Flux", "Flux2Klein", "ZImage")
)


def describe_origin(origin: Origin) -> Markdown:
    if origin.kind == "repo":
        url = f"{_HUB}/{origin.name}" + (f"/tree/{origin.revision}" if origin.revision else "")
        parts = [link(origin.name, url)]
    else:
        parts = [Markdown(f"{code(origin.name)} (local)") if origin.kind == "path" else code(origin.name)]
    pins = {"file": origin.file, "revision": origin.revision, "SHA-256": origin.sha256}
    if not origin.revision and not origin.sha256:
        pins["fingerprint"] = origin.fingerprint
    return Markdown(", ".join([*parts, *(f"{name} {code(pin)}" for name, pin in pins.items() if pin)]))


def describe_license(name: str, url: str | None) -> Markdown:
    return link(code(name), url) if url else code(name)


def describe_port(port: Port) -> Markdown:
    shape = ", ".join(map(str, port.shape))
    return Markdown(f"{code(port.name)} {text(port.dtype)} {code(f'[{shape}]')}")


class RowFacts:
    """What the overview's table says about a variant."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary

    @property
    def target(self) -> Target:
        name = self.summary.variant.target
        return TARGETS.get(name) or Target(name, name, name, "onnxruntime")

    @property
    def is_ir(self) -> bool:
        return self.summary.variant.format == "openvino"

    @property
    def is_plugin(self) -> bool:
        return self.target.is_plugin and not self.is_ir

    @property
    def package(self) -> str:
        return "openvino" if self.is_ir else self.target.package

    @property
    def is_known_format(self) -> bool:
        return self.summary.variant.format in GRAPH_FILES

    @property
    def weights(self) -> list[str]:
        return weights_of(self.summary.variant)

    @property
    def precision(self) -> str:
        return describe_precision(self.summary.variant.precision, self.weights)

    @property
    def library(self) -> str:
        return "openvino" if self.is_ir else "onnx"

    @property
    def tags(self) -> list[str]:
        return [self.library, self.summary.variant.precision, *self.weights, self.target.name]

    @property
    def shapes(self) -> str:
        if self.summary.repacked:
            return "as the original export allows"
        size, batch = self.summary.variant.size, self.summary.variant.batch
        sizes, batches = "any size", "any batch"
        if self.target.largest_scores:
            sizes, batches = f"up to {LARGEST_FREE_SIDE}x{LARGEST_FREE_SIDE}", "one at a time"
        return ", ".join(["{}x{}".format(*size) if size else sizes, f"batch {batch}" if batch else batches])

    @property
    def checked_on(self) -> str:
        return " and ".join(self.summary.checked_on)

    @property
    def stood_in(self) -> bool:
        return STAND_IN in self.summary.checked_on


class Facts(RowFacts):
    def __init__(self, manifest: Manifest, repo_id: str | None) -> None:
        super().__init__(Summary.of(manifest))
        self.manifest, self.repo_id = manifest, repo_id
        self.pipelines, self.terms = pipelines_for(manifest), Terms.of(manifest)

    @property
    def weights(self) -> list[str]:
        return sorted({record.weights for record in self.manifest.components.values() if record.weights})

    @property
    def matches_flow(self) -> bool:
        return bool(self.pipelines and self.pipelines.matches_flow)

    @property
    def side_step(self) -> int:
        """What a picture's sides are multiples of. A transformer takes two by two latents as one token."""
        return 16 if self.matches_flow else 8

    @property
    def reference(self) -> str:
        """What a snippet loads: the Hub branch, or a folder that holds a copy."""
        return f"{self.repo_id}:{self.manifest.tag}" if self.repo_id else "model"

    @property
    def title(self) -> str:
        if self.manifest.pipeline is None:
            return "A VAE for diffusion models"
        family = FAMILIES.get(self.manifest.family or "")
        return f"A {family.title if family else 'Stable Diffusion'} model"

    @property
    def task(self) -> str | None:
        """None where the artifact cannot make a picture by itself."""
        task = own_task(self.manifest)
        return None if task_obstacle(self.manifest, task) else task

    @property
    def controls(self) -> list[str]:
        """The names of its ControlNets."""
        return control_names(self.manifest.components)

    @property
    def sampling(self) -> str:
        """The scheduler and the settings that the model comes with, in words."""
        own = self.manifest.sampling
        parts = [
            f"{self.manifest.scheduler} ({self.manifest.scheduler_class})",
            own.spacing and f"{own.spacing} timesteps",
            own.steps and f"{own.steps} step{'s' * (own.steps > 1)}",
            own.guidance is not None and f"guidance {own.guidance:g}",
            own.size and not self.manifest.variant.size and "{}x{}".format(*own.size),
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    @property
    def call_arguments(self) -> dict[str, object]:
        """What a snippet passes to a pipeline. Other loaders know nothing of the model's settings."""
        own, fixed = self.manifest.sampling, self.manifest.variant.size
        is_guided = own.guidance is None or own.guidance > 1
        takes_negative = is_guided and self.pipelines and self.pipelines.batches_guidance
        arguments: dict[str, object] = {
            "guidance_scale": own.guidance,
            # Not every other pipeline has this argument, and some refuse it where it has no effect.
            "negative_prompt": own.negative_prompt if takes_negative else None,
        }
        if own.steps:
            # Starting from a picture skips up to seven tenths of the steps by default, and one must be left.
            arguments = {
                "num_inference_steps": max(own.steps, 1 if self.task in ("text-to-image", "editing") else 4)
            } | arguments
        size = fixed or (own.size if self.task == "text-to-image" else None)
        if size and self.task not in ("image-to-image", "editing"):
            arguments |= {"width": size[0], "height": size[1]}
        return {name: value for name, value in arguments.items() if value is not None}

    @property
    def runs_in_optimum_intel(self) -> bool:
        """Behind a language model, it may pad the prompt to another length and turn guidance off."""
        if not (self.is_ir and self.pipelines and self.task == "text-to-image"):
            return False
        guidance = self.manifest.sampling.guidance
        is_plain = not self.manifest.variant.batch and guidance is not None and guidance <= 1
        return is_plain or not self.pipelines.text_layers

    @property
    def takes_whole_timesteps(self) -> bool:
        return any(
            port.is_whole_timestep for each in self.manifest.components.values() for port in each.inputs
        )

    @property
    def runs_in_genai(self) -> bool:
        """OpenVINO GenAI has its own pipelines and schedulers, and no tiny autoencoder."""
        manifest = self.manifest
        encoders = (manifest.components[name] for name in with_role(manifest.components, "encoder"))
        return (
            self.runs_in_optimum_intel
            and manifest.pipeline in _GENAI_PIPELINES
            and manifest.scheduler in _GENAI_SCHEDULERS
            and (self.matches_flow or self.takes_whole_timesteps)
            and [each.outputs[0].name for each in encoders] == ["latent_parameters"]
            and not (manifest.variant.batch or with_role(manifest.left_out, "text_encoder"))
        )

    @property
    def example_weights(self) -> list[str]:
        """The names of the example component's files of weights."""
        paths = (path.partition("/") for path in self.manifest.files)
        return [name for folder, _, name in paths if folder == self.example[0] and name.endswith(".pb")]

    @property
    def foreign_arguments(self) -> dict[str, object]:
        """What other loaders need beyond those, since they would pad the prompt to another length."""
        family = FAMILIES.get(self.manifest.family or "")
        is_needed = family and family.card_prompt_length
        return {"max_sequence_length": family.long_prompt_length} if family and is_needed else {}

    @property
    def options(self) -> dict[str, str]:
        """The same for `publisher generate`, which would use them anyway: they show what to vary."""
        names = {"num_inference_steps": "steps", "guidance_scale": "guidance"}
        return {names[name]: f"{value:g}" for name, value in self.call_arguments.items() if name in names}

    def size_of(self, component: str | None = None) -> int:
        prefix = f"{component}/" if component else ""
        return distinct_size(entry for path, entry in self.manifest.files.items() if path.startswith(prefix))

    @property
    def checks(self) -> dict[str, CheckResult]:
        return {name: record.check for name, record in self.manifest.components.items() if record.check}

    @property
    def has_losses(self) -> bool:
        return any(check.loss is not None for check in self.checks.values())

    @property
    def example(self) -> tuple[str, dict[str, tuple[list[int], str]]]:
        """A component for the plain snippet, with the shape and type of each input."""
        components = self.manifest.components
        name = next(iter(with_role(components, "decoder") or components))
        return name, {
            port.name: (
                [side if isinstance(side, int) else _EXAMPLE_DIMENSIONS.get(side, 64) for side in port.shape],
                port.dtype,
            )
            for port in components[name].inputs
        }

    @property
    def license_files(self) -> list[str]:
        """Those that came with the source."""
        paths = (path for path in self.manifest.files if path != self.manifest.license_file)
        return [path for path in paths if path.upper().startswith(("LICENSE", "LICENCE", "NOTICE"))]

    def address_of(self, path: str) -> str:
        """Of one of the variant's files, from any page. A folder registry has no addresses."""
        return f"{_HUB}/{self.repo_id}/resolve/{self.manifest.tag}/{path}" if self.repo_id else path

    @property
    def license_link(self) -> str | None:
        same = (each for each in self.terms.families if license_name_of(each) == self.terms.license)
        return self.manifest.license_link or next((each.license_link for each in same), None)

    @property
    def further_licenses(self) -> list[tuple[Family, str]]:
        """The official models in it whose licence is not the recipe's, each with that licence's name."""
        names = ((family, license_name_of(family)) for family in self.terms.families)
        return [(family, name) for family, name in names if name != self.terms.license]

    @property
    def license_fields(self) -> dict[str, object]:
        """A recipe cannot lift the terms of its family's own licence, so the Hub is told of those."""
        family, manifest = self.terms.own_family, self.manifest
        binding = family if family and family.license_name else None
        is_stricter = binding and not binding.is_non_commercial and self.terms.non_commercial_licenses
        stated = manifest if binding is None or is_stricter else binding
        fields = {
            "license": stated.license if stated.license in LICENSES else "other",
            "license_name": stated.license_name,
            "license_link": stated.license_link,
        }
        return {name: value for name, value in fields.items() if value}

    @cached_property
    def license_text(self) -> str:
        """The OpenRAIL licences must go along with the weights, and most sources hold no copy of them."""
        year = 2022 if (self.manifest.family or "").startswith("sd21") else 2023
        texts = {"creativeml-openrail-m": "openrail-m-2022", "openrail++": f"openrail++-{year}"}
        licenses = (self.manifest.license, *(family.license for family in self.terms.families))
        name = next((texts[each] for each in licenses if each in texts), None)
        return (TEMPLATES / "licenses" / f"{name}.txt").read_text(encoding="utf-8") if name else ""

    @property
    def use_restrictions(self) -> Markdown:
        _, start, rest = self.license_text.partition(_RESTRICTIONS_START)
        return Markdown((start + rest).replace("\n\n", "\n").replace(":\n", ":\n\n", 1).strip())

    @property
    def base_fields(self) -> dict[str, Any]:
        """The models that the Hub is to list it under, and how it relates to them."""
        manifest, lineage = self.manifest, self.manifest.lineage
        _, *added = origins = origins_of(lineage)
        bases = [origin.name for origin in origins if origin.kind == "repo"]
        is_converted = lineage.source.kind == "repo" and not added
        if manifest.base_model:
            is_converted, bases = is_converted and [*manifest.base_model] == bases, [*manifest.base_model]
        elif lineage.source.kind != "repo" and manifest.family in FAMILIES:
            # The Hub knows only the model that it was tuned from, and it is no merge of that with the others.
            bases = [FAMILIES[manifest.family].repo]
        bases = list(dict.fromkeys(bases))
        relation = "merge" if len(bases) > 1 else "quantized" if is_converted else "finetune"
        return {"base_model": bases, "base_model_relation": relation} if bases else {}

    @property
    def metadata(self) -> dict[str, Any]:
        """The card's front matter, in the terms that the Hub validates."""
        family = self.terms.own_family
        pipelines = self.pipelines or (family.architecture.pipelines if family else PIPELINES[0])
        tags = [self.library, pipelines.hub_tag] + ["controlnet"] * bool(self.controls)
        tags += ["vae"] * (self.manifest.pipeline is None) + ["inpainting"] * (self.task == "inpainting")
        metadata = self.license_fields | self.base_fields
        if self.task:
            metadata["pipeline_tag"] = "text-to-image" if self.task == "text-to-image" else "image-to-image"
        return metadata | {"library_name": self.library, "tags": [*tags, *self.tags]}
