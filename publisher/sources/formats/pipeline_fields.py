"""The fields of a pipeline's small files that a build depends on, with their types and limits."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from publisher.networks.config_fields import (
    ConfigFields,
    Flag,
    Fraction,
    Number,
    Numeral,
    Positive,
    Small,
    WrongField,
)
from publisher.recipe.spec import PredictionType
from publisher.schedulers import Spacing


class SchedulerFields(ConfigFields):
    num_train_timesteps: Annotated[int, Field(ge=10, le=100_000)] = 1000
    beta_start: Annotated[Number, Field(ge=0, lt=1)] = 0
    beta_end: Annotated[Positive, Field(lt=1)] = 0.999
    beta_schedule: Literal[
        "linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "cosine", "exp", "laplace"
    ] = "linear"
    trained_betas: list[Fraction] | None = None
    prediction_type: PredictionType = "epsilon"
    timestep_spacing: Spacing = "leading"
    timestep_type: Literal["discrete", "continuous"] = "discrete"
    interpolation_type: Literal["linear", "log_linear"] = "linear"
    final_sigmas_type: Literal["zero", "sigma_min"] = "zero"
    sigma_schedule: Literal["karras", "exponential"] = "karras"
    steps_offset: Small = 0
    solver_order: Literal[1, 2, 3] = 2
    original_inference_steps: Annotated[int, Field(ge=1, le=100_000)] = 1
    sigma_min: Annotated[Number, Field(ge=0)] | None = None
    sigma_max: Positive | None = None
    sigma_data: Positive = 1
    rho: Positive = 1
    timestep_scaling: Positive = 1
    clip_sample_range: Positive = 1
    clip_sample: Flag = None
    thresholding: Flag = None
    set_alpha_to_one: Flag = None
    skip_prk_steps: Flag = None
    rescale_betas_zero_snr: Flag = None
    use_karras_sigmas: Flag = None
    use_exponential_sigmas: Flag = None
    use_beta_sigmas: Flag = None
    # Those of flow matching.
    shift: Positive = 1
    use_dynamic_shifting: Flag = None
    time_shift_type: Literal["exponential", "linear"] = "exponential"
    base_shift: Number | None = None
    max_shift: Number | None = None
    base_image_seq_len: Annotated[int, Field(ge=1)] = 256
    max_image_seq_len: Annotated[int, Field(ge=1)] = 4096
    shift_terminal: Annotated[Number, Field(ge=0, lt=1)] | None = None
    invert_sigmas: Flag = None
    stochastic_sampling: Flag = None

    def faults(self) -> Iterator[WrongField]:
        if self.beta_start > self.beta_end:
            yield "beta_start", f"{self.beta_start} is above beta_end, {self.beta_end}"
        if self.trained_betas is not None and len(self.trained_betas) != self.num_train_timesteps:
            yield "trained_betas", f"it must have {self.num_train_timesteps} entries, one for each timestep"
        if self.sigma_min and self.sigma_max and self.sigma_min >= self.sigma_max:
            yield "sigma_min", f"{self.sigma_min} is not below sigma_max, {self.sigma_max}"
        if self.base_image_seq_len >= self.max_image_seq_len:
            yield "base_image_seq_len", f"it is not below max_image_seq_len, {self.max_image_seq_len}"


class TokenFields(ConfigFields):
    content: Annotated[str, Field(min_length=1)]


class TokenizerFields(ConfigFields):
    model_max_length: Annotated[float, Field(ge=16)] | None = None
    padding_side: Literal["right"] = "right"
    model_input_names: list[str] = Field([])
    truncation_side: Literal["right", "left"] = "right"
    bos_token: str | TokenFields = ""
    eos_token: str | TokenFields = ""
    pad_token: str | TokenFields = ""
    unk_token: str | TokenFields = ""
    extra_ids: Annotated[int, Field(ge=0, le=10_000)] = 100
    added_tokens_decoder: dict[Numeral, TokenFields] = Field({})
    additional_special_tokens: list[str | TokenFields] | None = None
    extra_special_tokens: list[str | TokenFields] | dict[str, str | TokenFields] | None = None


_Pixels = Annotated[int, Field(ge=1, le=1024)]
_Sides = dict[Literal["height", "width", "shortest_edge", "longest_edge"], _Pixels | None]


class FeatureExtractorFields(ConfigFields):
    size: _Pixels | _Sides = 224
    crop_size: _Pixels | _Sides = 224
    resample: Annotated[int, Field(ge=0, le=5)] = 3
    image_mean: Annotated[list[Number], Field(min_length=3, max_length=3)] = Field([0] * 3)
    image_std: Annotated[list[Positive], Field(min_length=3, max_length=3)] = Field([1] * 3)
    rescale_factor: Positive = 1


class IndexFields(ConfigFields):
    force_zeros_for_empty_prompt: Flag = None
    requires_aesthetics_score: Flag = None
    is_distilled: Flag = None
