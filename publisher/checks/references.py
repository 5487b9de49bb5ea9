"""The cases that a component is checked on.

Inputs are chained as in a pipeline: the denoiser gets the source's own text states and latents, and the
decoder the encoder's latents. Activation ranges are then those of real use. Each kind of network says how.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import xxhash

from publisher.arrays import Array, Arrays
from publisher.build_key import tool_versions
from publisher.cache import key_of
from publisher.checkpoint import Checkpoint, Network
from publisher.checks.cases import Case
from publisher.checks.headroom import FreeSize
from publisher.code_hashes import all_build_code
from publisher.families.components import TOKENIZER_OF, network_of, role_of, with_role
from publisher.families.slots import Role
from publisher.networks.kinds import kind_of, settings_of
from publisher.networks.probes import CheckInputs, Probe, noise_latents
from publisher.recipe.spec import CheckLevel
from publisher.template import GraphSpec, Template

# The side at which `--check full` runs a network whose config names none.
_USUAL_PIXELS = 512


class References(ABC):
    """The cases of one component. It is also the `Feeder` from which networks make their inputs."""

    def __init__(
        self, checkpoint: Checkpoint, spec: GraphSpec, template: Template, level: CheckLevel
    ) -> None:
        self.checkpoint, self.spec, self.template, self.geometry = checkpoint, spec, template, spec.geometry
        self.is_edm = checkpoint.is_edm
        # An autoencoder's config gives its size in pixels, and a denoiser's in latents.
        scale, stated = spec.geometry.pixels_per_latent, template.config.get("sample_size")
        in_pixels = not stated or spec.role in ("encoder", "decoder")
        self.native_side = int(np.max(stated or _USUAL_PIXELS)) // (scale if in_pixels else 1)
        batch = template.inputs[0].shape[0]
        self.probes = self.check_inputs(spec.component).probes(
            spec, batch if isinstance(batch, int) else None, self.native_side if level == "full" else None
        )

    @abstractmethod
    def case(self, component: str, probe: Probe) -> Case:
        """The probe's inputs, and what the source makes of them."""

    @property
    def key(self) -> str:
        return key_of([self.case_key(self.spec.component, probe) for probe in self.probes])

    def cases(self) -> list[Case]:
        return [self.case(self.spec.component, probe) for probe in self.probes]

    def first_case(self) -> Case:
        return self.case(self.spec.component, self.probes[0])

    def network(self, component: str) -> Network:
        return self.checkpoint.networks[network_of(component)]

    def check_inputs(self, component: str) -> CheckInputs:
        role = role_of(component)
        assert role is not None
        return kind_of(self.network(component).class_name).check_inputs[role]

    def inputs(self, component: str, probe: Probe) -> Arrays:
        return self.check_inputs(component).make(self, component, probe)

    def case_key(self, component: str, probe: Probe) -> str:
        """A name for all that a case depends on."""
        checkpoint, fed_by = self.checkpoint, self.check_inputs(component).fed_by
        used = [component, *(name for role in fed_by for name in self.components(role))]
        networks = {name: (self.network(name).fingerprint, self.network(name).config) for name in used}
        folders = tuple(f"{TOKENIZER_OF[name]}/" for name in used if name in TOKENIZER_OF)
        tokenizers = {
            path: xxhash.xxh3_128_hexdigest(data)
            for path, data in checkpoint.originals.items()
            if path.startswith(folders)
        }
        inputs = (networks, tokenizers, checkpoint.added_tokens, self.is_edm, asdict(self.geometry))
        return key_of(component, repr(probe), *inputs, tool_versions(), all_build_code())

    def free_size(self) -> FreeSize | None:
        """None unless the component takes pictures of any size."""
        component = self.spec.component
        takes = self.check_inputs(component).takes
        if takes is None or isinstance(self.template.inputs[0].shape[-1], int):
            return None
        larger = replace(
            self.probes[0], batch=self.probes[0].batch if self.spec.batch else 1, height=32, width=40
        )
        scale = 1 if takes == "pixels" else self.geometry.pixels_per_latent
        return FreeSize(scale, lambda: self.inputs(component, larger))

    def settings(self, component: str) -> Any:
        network = self.network(component)
        # A repacked graph knows its own channels better than a borrowed config does.
        is_own = network is self.network(self.spec.component)
        return settings_of(network.class_name, self.template.config if is_own else network.config)

    def components(self, role: Role) -> list[str]:
        return with_role(self.checkpoint.components, role)

    def outputs(self, component: str, probe: Probe) -> Arrays:
        return self.case(component, probe).expected

    def latents(self, probe: Probe) -> Array:
        if not self.components("encoder"):
            return noise_latents(self.settings(self.components("decoder")[0]), probe)
        (encoder,) = self.components("encoder")
        return self.outputs(encoder, Probe(probe.batch, probe.height, probe.width))["latent_sample"]

    def tokenize(self, component: str, probe: Probe) -> Arrays:
        from publisher.checks.source_pipeline import source_tokens

        return source_tokens(self.checkpoint, component, probe)
