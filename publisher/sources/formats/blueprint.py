"""All of a pipeline but its weights: its index, configs, scheduler, tokenizers and licence."""

from dataclasses import dataclass, field
from typing import Any

from publisher.checkpoint import SCHEDULER_FILE, Geometry
from publisher.families.components import TOKENIZER_OF, with_role
from publisher.families.family import TASK_BY_CHANNELS, Family, Pipelines, Task
from publisher.families.known import FAMILIES, pipelines_of, recognise
from publisher.families.slots import CLIP_TOKENIZER, SLOTS, TOKENIZER_CLASS, VAE
from publisher.networks.kinds import settings_of
from publisher.schedulers import Config
from publisher.sources.formats.config_files import encode
from publisher.sources.formats.pipeline_index import class_in
from publisher.sources.formats.tokenizer_files import Tokenizer

FEATURE_EXTRACTOR_FILE = "feature_extractor/preprocessor_config.json"


@dataclass
class Blueprint:
    """`configs` has one for each network that `index` names, and `tokenizers` one for each text encoder.

    `files` are carried into the artifact as they are. `originals` and `notes` are as in a Checkpoint.
    `named_family` is the one that the recipe, the repository or a file's hash says that it is.
    """

    index: Config
    scheduler: Config
    configs: dict[str, Config] = field(default_factory=dict)
    tokenizers: dict[str, Tokenizer] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    originals: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    named_family: str | None = None

    @property
    def pipelines(self) -> Pipelines:
        pipelines = pipelines_of(self.index["_class_name"])
        assert pipelines is not None, "reading an index gives it a known class"
        return pipelines

    @property
    def denoiser(self) -> str:
        """The name of that network."""
        return with_role(self.configs, "denoiser")[0]

    @property
    def task(self) -> Task:
        """The task that it was made for."""
        channels = 0 if self.pipelines.matches_flow else self.settings(self.denoiser).in_channels
        return TASK_BY_CHANNELS.get(channels) or self.pipelines.tasks[self.index["_class_name"]]

    @property
    def latent_channels(self) -> int:
        """Those of the latents that the denoiser makes."""
        denoiser = self.settings(self.denoiser)
        return int(denoiser.latent_channels if self.pipelines.matches_flow else denoiser.out_channels)

    @property
    def clips(self) -> list[str]:
        """The text encoders that are CLIPs. Any other is a language model, which reads longer prompts."""
        encoders = with_role(self.configs, "text_encoder")
        return [name for name in encoders if TOKENIZER_CLASS[self.class_of(name)] == CLIP_TOKENIZER]

    def class_of(self, network: str) -> str:
        return class_in(self.index, network) or self.pipelines.classes[network][0]

    def settings(self, network: str) -> Any:
        """The network's config, with its library's defaults."""
        return settings_of(self.class_of(network), self.configs[network])

    def family(self) -> Family:
        """The family that its configs describe, or the named one where that has a stricter licence.

        A FLUX.1 dev whose guidance layers were removed has the configs of schnell.
        """
        filled = {name: class_in(self.index, name) is not None for name in SLOTS}
        denoiser = self.configs[self.denoiser] | {"_class_name": self.class_of(self.denoiser)}
        found = recognise(self.scheduler | denoiser | filled)
        named = FAMILIES[self.named_family or found.name]
        return named if named.is_non_commercial and named.architecture == found.architecture else found

    def geometry(self) -> Geometry:
        """From the configs. The family supplies what belongs to a network that the source lacks."""
        architecture, denoiser = self.family().architecture, self.settings(self.denoiser)
        vae = self.settings(VAE.name) if VAE.name in self.configs else architecture.latent_space
        lengths = [self.settings(name).prompt_length for name in self.clips]
        lengths += [self.tokenizers[TOKENIZER_OF[name]].config["model_max_length"] for name in self.clips]
        return Geometry(
            pixels_per_latent=vae.pixels_per_latent,
            prompt_length=min(filter(None, lengths), default=architecture.prompt_length),
            long_prompt_length=self.family().long_prompt_length,
            reads_hidden_states=self.pipelines.reads_hidden_states,
            pooled_width=denoiser.pooled_width
            if self.pipelines.matches_flow
            else self._pooled_width(denoiser),
            rows_per_picture=self._rows_per_picture(denoiser),
        )

    def _rows_per_picture(self, denoiser: Any) -> int:
        """Editing has a pass without the picture too. A guidance that is an input needs no second pass."""
        if self.pipelines.matches_flow:
            return 2 if self.pipelines.batches_guidance else 1
        return 3 if self.task == "editing" else 1 if denoiser.time_cond_proj_dim else 2

    def _pooled_width(self, denoiser: Any) -> int | None:
        """A UNet's config gives it only as a sum with the time ids."""
        if not denoiser.addition_embed_type:
            return None
        if self.pipelines.prompt_encoder.name in self.configs:
            return int(self.settings(self.pipelines.prompt_encoder.name).pooled_width)
        time_ids = 5 if self.index.get("requires_aesthetics_score") else 6
        return int(
            denoiser.projection_class_embeddings_input_dim - time_ids * denoiser.addition_time_embed_dim
        )

    def all_files(self) -> dict[str, bytes]:
        files = self.files | {SCHEDULER_FILE: encode(self.scheduler)}
        for folder, tokenizer in self.tokenizers.items():
            files |= {f"{folder}/{name}": data for name, data in tokenizer.files().items()}
        return files
