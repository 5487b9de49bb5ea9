"""The fields of each config that a build depends on, with their types and limits.

diffusers and transformers take almost any value and fail later, somewhere else, or run out of memory. Every
limit here is far above what a real model has. Fields that are not listed are left to those libraries.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from publisher.errors import SourceError
from publisher.recipe.spec import PredictionType
from publisher.schedulers import Spacing

MAX_LEVELS = 8
MAX_TRANSFORMER_BLOCKS = 512

Level = TypeVar("Level")
Levels = Annotated[list[Level], Field(min_length=1, max_length=MAX_LEVELS)]
Width = Annotated[int, Field(ge=1, le=2**16)]
Depth = Annotated[int, Field(ge=0, le=64)]
Small = Annotated[int, Field(ge=0, le=16)]
Side = Annotated[int, Field(ge=1, le=8192)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Numeral = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Activation = Literal["silu", "swish", "mish", "gelu", "relu"]
# Some converters write null for false. Where the default is true, null could mean either.
Flag = bool | None

# A field's name, and what is wrong with it.
WrongField = tuple[str, str]


class ConfigFields(BaseModel, strict=True, defer_build=True):
    def faults(self) -> Iterator[WrongField]:
        """What is wrong between fields that are each valid."""
        yield from ()


def require_valid(kind: type[ConfigFields], config: dict[str, Any], label: str) -> None:
    """Raise one line that names the file and the first wrong field."""
    try:
        fault = next(kind.model_validate(config).faults(), None)
    except ValidationError as error:
        problem = error.errors()[0]
        names = [str(part) for part in problem["loc"][: 2 if "_config" in str(problem["loc"][0]) else 1]]
        wanted = problem["msg"].replace("Input should", "it must").replace("List should", "it must")
        fault = ".".join(names), f"{wanted}, not {problem['input']!r:.60}"
    if fault:
        raise SourceError(f"{label} has a wrong {fault[0]}: {fault[1]}.")


def _each_level(value: Any, levels: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * levels


class _Blocks(ConfigFields):
    act_fn: Activation = "silu"
    norm_num_groups: Width = 32
    block_out_channels: Levels[Width] = Field([320, 640, 1280, 1280])

    def level_faults(self, *names: str) -> Iterator[WrongField]:
        widths = self.block_out_channels
        for name in names:
            value = getattr(self, name)
            if isinstance(value, list) and len(value) != len(widths):
                yield name, f"it has {len(value)} entries, and block_out_channels has {len(widths)}"
        if any(width % self.norm_num_groups for width in widths):
            yield "norm_num_groups", f"{self.norm_num_groups} does not divide block_out_channels, {widths}"


class UnetFields(_Blocks):
    sample_size: (
        Annotated[int, Field(ge=1, le=1024)] | Annotated[list[Side], Field(min_length=2, max_length=2)] | None
    ) = None
    in_channels: Width = 4
    out_channels: Width = 4
    down_block_types: Levels[
        Literal["CrossAttnDownBlock2D", "DownBlock2D", "AttnDownBlock2D", "SimpleCrossAttnDownBlock2D"]
    ] = Field(["CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"])
    up_block_types: Levels[
        Literal["CrossAttnUpBlock2D", "UpBlock2D", "AttnUpBlock2D", "SimpleCrossAttnUpBlock2D"]
    ] = Field(["UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"])
    mid_block_type: Literal[
        "UNetMidBlock2DCrossAttn", "UNetMidBlock2D", "UNetMidBlock2DSimpleCrossAttn", None
    ] = None
    layers_per_block: Annotated[Small, Field(ge=1)] | Levels[Annotated[Small, Field(ge=1)]] = 2
    transformer_layers_per_block: Depth | Levels[Depth | Levels[Depth]] = 1
    reverse_transformer_layers_per_block: Levels[Depth | Levels[Depth]] | None = None
    attention_head_dim: Width | Levels[Width] = 8
    num_attention_heads: None = None
    cross_attention_dim: Width | Levels[Width] = 1280
    only_cross_attention: bool | Levels[bool] = False
    downsample_padding: Literal[0, 1] = 1
    conv_in_kernel: Literal[1, 3, 5, 7] = 3
    conv_out_kernel: Literal[1, 3, 5, 7] = 3
    freq_shift: Annotated[Number, Field(ge=0, le=1)] = 0
    norm_eps: Annotated[Positive, Field(le=1)] = 1e-5
    dropout: Fraction = 0
    mid_block_scale_factor: Positive = 1
    resnet_out_scale_factor: Positive = 1
    resnet_time_scale_shift: Literal["default", "scale_shift"] = "default"
    time_embedding_type: Literal["positional"] = "positional"
    time_embedding_dim: Width | None = None
    time_embedding_act_fn: Activation | None = None
    timestep_post_act: Activation | None = None
    time_cond_proj_dim: Annotated[Width, Field(ge=4)] | None = None
    addition_embed_type: Literal["text_time", None] = None
    addition_time_embed_dim: Annotated[Width, Field(ge=4)] | None = None
    projection_class_embeddings_input_dim: Width | None = None
    attention_type: Literal["default"] = "default"
    # Inputs and layers that no pipeline of Stable Diffusion 1, 2 or XL has.
    class_embed_type: None = None
    num_class_embeds: None = None
    encoder_hid_dim: None = None
    encoder_hid_dim_type: None = None
    cross_attention_norm: None = None
    dual_cross_attention: Literal[False, None] = None
    class_embeddings_concat: Literal[False, None] = None
    center_input_sample: Flag = None
    flip_sin_to_cos: bool = True
    use_linear_projection: Flag = None
    upcast_attention: Flag = None
    resnet_skip_time_act: Flag = None
    mid_block_only_cross_attention: Flag = None

    def faults(self) -> Iterator[WrongField]:
        yield from self.level_faults(
            *("down_block_types", "up_block_types", "layers_per_block", "transformer_layers_per_block"),
            *("reverse_transformer_layers_per_block", "attention_head_dim", "cross_attention_dim"),
            "only_cross_attention",
        )
        widths = self.block_out_channels
        heads = _each_level(self.attention_head_dim, len(widths))
        if any(width % count for width, count in zip(widths, heads, strict=True)):
            yield (
                "attention_head_dim",
                f"{self.attention_head_dim} does not divide block_out_channels, {widths}",
            )
        blocks = 0
        for layers, depth in zip(
            _each_level(self.layers_per_block, len(widths)),
            _each_level(self.transformer_layers_per_block, len(widths)),
            strict=True,
        ):
            if isinstance(depth, list) and (
                len(depth) != layers or not self.reverse_transformer_layers_per_block
            ):
                yield "transformer_layers_per_block", "it does not fit layers_per_block and its reverse"
            blocks += (2 * layers + 1) * max(_each_level(depth, 1))
        if blocks > MAX_TRANSFORMER_BLOCKS:
            yield "transformer_layers_per_block", f"it makes more than {MAX_TRANSFORMER_BLOCKS} blocks"
        for name in ("addition_time_embed_dim", "projection_class_embeddings_input_dim"):
            if self.addition_embed_type and getattr(self, name) is None:
                yield name, "addition_embed_type needs it"


class VaeFields(_Blocks):
    block_out_channels: Levels[Width] = Field([64])
    down_block_types: Levels[Literal["DownEncoderBlock2D", "AttnDownEncoderBlock2D"]] = Field(
        ["DownEncoderBlock2D"]
    )
    up_block_types: Levels[Literal["UpDecoderBlock2D", "AttnUpDecoderBlock2D"]] = Field(["UpDecoderBlock2D"])
    layers_per_block: Annotated[Small, Field(ge=1)] = 1
    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3
    latent_channels: Annotated[int, Field(ge=1, le=256)] = 4
    sample_size: Side | Annotated[list[Side], Field(min_length=1, max_length=2)] = 32
    scaling_factor: Annotated[Number, Field(ge=1e-3, le=1e3)] = 1
    shift_factor: Number | None = None
    latents_mean: list[Number] | None = None
    latents_std: list[Positive] | None = None
    force_upcast: Flag = None
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True
    mid_block_add_attention: bool = True

    def faults(self) -> Iterator[WrongField]:
        yield from self.level_faults("down_block_types", "up_block_types")
        for name in ("latents_mean", "latents_std"):
            if (values := getattr(self, name)) is not None and len(values) != self.latent_channels:
                yield name, f"it has {len(values)} entries, and latent_channels is {self.latent_channels}"


class _ClipTower(ConfigFields):
    hidden_size: Width = 512
    intermediate_size: Width = 2048
    projection_dim: Width = 512
    num_attention_heads: Width = 8
    num_hidden_layers: Annotated[int, Field(ge=1, le=128)] = 12
    hidden_act: Literal["quick_gelu", Activation] = "quick_gelu"
    layer_norm_eps: Annotated[Positive, Field(le=1)] = 1e-5
    attention_dropout: Fraction = 0
    id2label: dict[Numeral, str] | None = None

    def faults(self) -> Iterator[WrongField]:
        if self.hidden_size % self.num_attention_heads:
            yield (
                "num_attention_heads",
                f"{self.num_attention_heads} does not divide hidden_size, {self.hidden_size}",
            )


class TextEncoderFields(_ClipTower):
    vocab_size: Annotated[int, Field(ge=3, le=2**20)] = 49408
    max_position_embeddings: Annotated[int, Field(ge=16, le=4096)] = 77
    bos_token_id: int | None = None
    pad_token_id: int | None = None
    eos_token_id: Annotated[int, Field(ge=0)] = 49407


class VisionTowerFields(_ClipTower):
    hidden_size: Width = 768
    num_attention_heads: Width = 12
    image_size: Annotated[int, Field(ge=1, le=1024)] = 224
    patch_size: Annotated[int, Field(ge=4, le=1024)] = 32
    num_channels: Literal[3] = 3


class SafetyCheckerFields(ConfigFields):
    projection_dim: Width = 512
    id2label: dict[Numeral, str] | None = None
    text_config: _ClipTower | None = None
    vision_config: VisionTowerFields | None = None
    vision_config_dict: VisionTowerFields | None = None

    def faults(self) -> Iterator[WrongField]:
        for name, tower in self:
            if isinstance(tower, _ClipTower):
                yield from ((f"{name}.{field}", problem) for field, problem in tower.faults())


NETWORK_FIELDS: dict[str, type[ConfigFields]] = {
    "unet": UnetFields,
    "vae": VaeFields,
    "text_encoder": TextEncoderFields,
    "text_encoder_2": TextEncoderFields,
    "safety_checker": SafetyCheckerFields,
}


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

    def faults(self) -> Iterator[WrongField]:
        if self.beta_start > self.beta_end:
            yield "beta_start", f"{self.beta_start} is above beta_end, {self.beta_end}"
        if self.trained_betas is not None and len(self.trained_betas) != self.num_train_timesteps:
            yield "trained_betas", f"it must have {self.num_train_timesteps} entries, one for each timestep"
        if self.sigma_min and self.sigma_max and self.sigma_min >= self.sigma_max:
            yield "sigma_min", f"{self.sigma_min} is not below sigma_max, {self.sigma_max}"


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
