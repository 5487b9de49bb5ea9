"""The same seeded inputs for anyone's export of a UNet or a VAE decoder."""

import numpy as np

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


def inputs_for(session, batch: int, size: int) -> dict[str, np.ndarray]:
    inputs = {}
    for port in session.get_inputs():
        dtype = _TYPES[port.type]
        if port.name == "timestep":
            inputs[port.name] = np.full([1] * len(port.shape), 500, dtype)
            continue
        middle = {4: (4, size // 8, size // 8), 3: (77, port.shape[-1]), 2: (port.shape[-1],)}[
            len(port.shape)
        ]
        inputs[port.name] = np.random.default_rng(0).standard_normal((batch, *middle)).astype(dtype)
    return inputs
