"""The cases that a component is checked on.

Inputs are chained as in a pipeline: the UNet gets the source's own text states and latents, and the decoder
the encoder's latents. Activation ranges are then those of real use.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from publisher.artifact.manifest import Port
from publisher.build_key import BUILD_CODE, code_hash, tool_versions
from publisher.cache import key_of
from publisher.checkpoint import SCHEDULER_FILE, Checkpoint
from publisher.checks.headroom import FreeSize
from publisher.checks.probes import EDM_TIMESTEPS, TIMESTEPS, Arrays, Case, Probe, noise, pictures, probes_for
from publisher.families.components import NETWORK_OF, TOKENIZER_OF
from publisher.recipe.spec import CheckLevel
from publisher.schedulers import is_edm
from publisher.template import GraphSpec, Template

_TEXT_ENCODERS: tuple[str, ...] = ("text_encoder", "text_encoder_2")
_LATENT_SCALING = 0.18215
# What SDXL's pipelines pass: original size, crop, and target size or (the refiner) an aesthetic score.
_TIME_IDS = {6: (1024, 1024, 0, 0, 1024, 1024), 5: (1024, 1024, 0, 0, 6)}


def _cycled(array: Any, count: int, axis: int = 0) -> NDArray[np.float32]:
    return np.take(np.asarray(array, np.float32), range(count), axis, mode="wrap")


class References(ABC):
    """The cases of one component."""

    def __init__(
        self, checkpoint: Checkpoint, spec: GraphSpec, template: Template, level: CheckLevel
    ) -> None:
        self.checkpoint, self.spec = checkpoint, spec
        self.ports = {port.name: port for port in template.inputs}
        batch = template.inputs[0].shape[0]
        side = np.max(template.config.get("sample_size") or 512 // spec.scale)
        self.native_side = int(side) // (spec.scale if spec.class_name == "AutoencoderKL" else 1)
        self.probes = probes_for(spec, batch if isinstance(batch, int) else None, self.native_side, level)
        self._outputs = {port.name for port in template.outputs}

    @property
    def key(self) -> str:
        return key_of([self.case_key(self.spec.component, probe) for probe in self.probes])

    def cases(self) -> list[Case]:
        return [self._own_case(probe) for probe in self.probes]

    def first_case(self) -> Case:
        return self._own_case(self.probes[0])

    def _own_case(self, probe: Probe) -> Case:
        case = self.case(self.spec.component, probe)
        if self.spec.hidden_states or self.spec.component not in _TEXT_ENCODERS:
            return case
        return replace(
            case, expected={name: array for name, array in case.expected.items() if name in self._outputs}
        )

    def case_key(self, component: str, probe: Probe) -> str:
        checkpoint = self.checkpoint
        feeding = {"unet", "vae", *_TEXT_ENCODERS} if component == "unet" else {NETWORK_OF[component]}
        networks = {
            name: (network.fingerprint, network.config)
            for name, network in checkpoint.networks.items()
            if name in feeding
        }
        tokenizers = {
            path: xxhash.xxh3_128_hexdigest(data)
            for path, data in checkpoint.originals.items()
            if any(
                path.startswith(f"{TOKENIZER_OF[name]}/") for name in networks.keys() & TOKENIZER_OF.keys()
            )
        }
        timesteps = self._timesteps if component == "unet" else None
        inputs = (networks, tokenizers, checkpoint.added_tokens, timesteps, self.spec.scale)
        return key_of(component, repr(probe), *inputs, tool_versions(), code_hash(*BUILD_CODE))

    @property
    def _timesteps(self) -> tuple[float, ...]:
        scheduler = json.loads(self.checkpoint.files.get(SCHEDULER_FILE, b"{}"))
        return EDM_TIMESTEPS if is_edm(scheduler) else TIMESTEPS

    def free_size(self) -> FreeSize | None:
        """None unless the component takes pictures of any size."""
        component = self.spec.component
        fixed = isinstance(next(iter(self.ports.values())).shape[-1], int)
        if fixed or NETWORK_OF[component] not in ("unet", "vae"):
            return None
        larger = replace(
            self.probes[0], batch=self.probes[0].batch if self.spec.batch else 1, height=32, width=40
        )
        return FreeSize(
            1 if component == "vae_encoder" else self.spec.scale, lambda: self.inputs(component, larger)
        )

    @abstractmethod
    def case(self, component: str, probe: Probe) -> Case:
        """The probe's inputs, and what the source makes of them."""

    def inputs(self, component: str, probe: Probe) -> Arrays:
        makers: dict[str, Callable[[Probe], Arrays]] = {
            "text_encoder": lambda probe: self._prompts("text_encoder", probe),
            "text_encoder_2": lambda probe: self._prompts("text_encoder_2", probe),
            "unet": self._denoising_step,
            "vae_encoder": lambda probe: {"sample": self._pictures(probe)},
            "vae_decoder": lambda probe: {"latent_sample": self.latents(probe)},
            "safety_checker": self._screening,
        }
        return makers[component](probe)

    def _prompts(self, encoder: str, probe: Probe) -> Arrays:
        from publisher.checks.source_pipeline import source_tokenizer

        prompts = [probe.prompts[at % len(probe.prompts)] for at in range(probe.batch)]
        tokenizer = source_tokenizer(self.checkpoint, encoder)
        ids = tokenizer(prompts, padding="max_length", max_length=probe.tokens, truncation=True).input_ids
        return {"input_ids": np.array(ids, np.int32)}

    def _pictures(self, probe: Probe) -> NDArray[np.float32]:
        return pictures(probe.batch, probe.height * self.spec.scale, probe.width * self.spec.scale)

    def latents(self, probe: Probe) -> NDArray[np.float32]:
        return self.case("vae_encoder", Probe(probe.batch, probe.height, probe.width)).expected[
            "latent_sample"
        ]

    def _screening(self, probe: Probe) -> Arrays:
        side = _fixed(self.ports["clip_input"])
        images = self._pictures(probe).transpose(0, 2, 3, 1) / 2 + 0.5
        return {"clip_input": pictures(probe.batch, side, side) * 2, "images": np.ascontiguousarray(images)}

    def conditioning(self, probe: Probe) -> Arrays:
        """Noise stands in where the recipe leaves the text encoders out."""
        length, width = self.spec.prompt_length, _fixed(self.ports["encoder_hidden_states"])
        texts = [
            self.case(name, Probe(len(probe.prompts), tokens=length, prompts=probe.prompts)).expected
            for name in _TEXT_ENCODERS
            if name in self.checkpoint.networks
        ]
        layers = [_text_states(text, "text_embeds" in self.ports) for text in texts]
        complete = sum(layer.shape[-1] for layer in layers) == width
        states = np.concatenate(layers, axis=-1) if complete else noise(len(probe.prompts), length, width)
        longer = [np.roll(states, -at, axis=0) for at in range(math.ceil(probe.tokens / length))]
        inputs = {"encoder_hidden_states": _cycled(np.concatenate(longer, axis=1), probe.batch)}
        if "text_embeds" in self.ports:
            pooled = texts[-1]["text_embeds"] if complete else noise(1, _fixed(self.ports["text_embeds"]))
            count = _fixed(self.ports["time_ids"])
            inputs["text_embeds"] = _cycled(pooled, probe.batch)
            inputs["time_ids"] = _cycled([_TIME_IDS.get(count, [512] * count)], probe.batch)
        if "timestep_cond" in self.ports:
            inputs["timestep_cond"] = np.sin(noise(probe.batch, _fixed(self.ports["timestep_cond"])))
        return inputs

    def _denoising_step(self, probe: Probe) -> Arrays:
        chosen, count = (slice(1, 2), 1) if probe.shared_timestep else (slice(None), probe.batch)
        timestep = _cycled(self._timesteps[chosen], count)
        sample = noise(probe.batch, _fixed(self.ports["sample"], 1), probe.height, probe.width)
        if vae := self.checkpoint.networks.get("vae"):
            mean, deviation = (
                np.array(vae.config.get(f"latents_{name}") or usual, np.float32).reshape(-1, 1, 1)
                for name, usual in (("mean", 0), ("std", 1))
            )
            clean = (self.latents(probe) - mean) / deviation
            clean *= np.float32(vae.config.get("scaling_factor") or _LATENT_SCALING)
            angle = (_cycled(TIMESTEPS[chosen], count) * np.float32(np.pi / 2000))[:, None, None, None]
            sample = np.cos(angle) * _cycled(clean, sample.shape[1], axis=1) + np.sin(angle) * sample
        return {"sample": sample, "timestep": timestep, **self.conditioning(probe)}


def _fixed(port: Port, axis: int = -1) -> int:
    return int(port.shape[axis])


def _text_states(outputs: Arrays, penultimate: bool) -> NDArray[Any]:
    hidden: Sequence[str] = [name for name in outputs if name.startswith("hidden_states.")]
    return outputs[hidden[-2] if penultimate else "last_hidden_state"]
