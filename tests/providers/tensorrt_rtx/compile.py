"""python compile.py MODEL...: builds an RTX 40 GPU's engine of each graph, and prints its size.

That needs no GPU. Free dimensions are fixed first, as `generate` fixes them.
"""

import sys

import tensorrt_rtx_bindings as trt

SIZES = {"batch_size": 2, "steps": 1, "picture_tokens": 1024}


def engine_of(model):
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(model), [parser.get_error(at) for at in range(parser.num_errors)]
    for port in map(network.get_input, range(network.num_inputs)):
        port.shape = [
            size if size > 0 else SIZES.get(port.get_dimension_name(at), 64)
            for at, size in enumerate(port.shape)
        ]
    config = builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    return builder.build_serialized_network(network, config)


for path in sys.argv[1:]:
    engine = engine_of(path)
    assert engine, f"no engine for {path}"
    print(engine.nbytes)
