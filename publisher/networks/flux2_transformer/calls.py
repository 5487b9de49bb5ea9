"""How FLUX.2's transformer is called, with the names of inputs and outputs that optimum-intel needs."""

from typing import Any

from publisher.graph.emitter import FP32
from publisher.graph.tracing.sizes import RunTimeSizes
from publisher.graph.tracing.trace import Call, Input
from publisher.graph.tracing.tracer import Tracer
from publisher.networks.dividing import STREAM_DIVISOR, divide_stream
from publisher.networks.flux2_transformer.fields import Flux2Fields
from publisher.networks.flux_transformer.calls import denoise, picture_tokens, use_rotary_operation
from publisher.networks.fused_layers import use_fused_layers
from publisher.networks.input_sizes import batch_size, long_prompt_length
from publisher.networks.skeleton import TorchNetwork
from publisher.template import GraphSpec


def _inputs(spec: GraphSpec, sizes: RunTimeSizes) -> list[Input]:
    config, batch = Flux2Fields.model_construct(**spec.config), batch_size(spec, sizes)
    tokens, length = picture_tokens(spec, sizes), long_prompt_length(spec, sizes)
    return [
        Input("hidden_states", (batch, tokens, config.in_channels)),
        # Qwen3's states come near the end of fp16.
        Input("encoder_hidden_states", (batch, length, config.context_width), FP32),
        Input("timestep", (batch,), FP32),
        Input("img_ids", (batch, tokens, config.position_axes), FP32),
        Input("txt_ids", (batch, length, config.position_axes), FP32),
    ]


def _prepare(tracer: Tracer, module: Any) -> None:
    use_fused_layers(tracer, module)
    use_rotary_operation(module)
    divide_stream(
        tracer, module, writers=("x_embedder", "*.to_out", "*.to_out.0", "*.to_add_out", "*.linear_out")
    )
    if tracer.spec.precision == "fp16":
        # This layer has no bias, so dividing its input divides its result.
        module.context_embedder.register_forward_pre_hook(lambda layer, inputs: inputs[0] / STREAM_DIVISOR)


NETWORK = TorchNetwork(calls={"denoiser": Call(denoise, _inputs, _prepare)})
