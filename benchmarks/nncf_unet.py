"""Quantizes optimum-intel's UNet with NNCF, as a transformer, on six samples. Runs in optimum-intel's Python.

python benchmarks/nncf_unet.py EXPORT OUTPUT
"""

import sys
from pathlib import Path

import nncf
import numpy as np
import openvino

_TIMESTEPS = (999, 800, 600, 400, 200, 1)

export, output = map(Path, sys.argv[1:])
random = np.random.default_rng(1)
samples = [
    {
        "sample": random.standard_normal((2, 4, 64, 64), np.float32),
        "timestep": np.array([timestep]),
        "encoder_hidden_states": random.standard_normal((2, 77, 768), np.float32),
    }
    for timestep in _TIMESTEPS
]
model = openvino.Core().read_model(export / "unet/openvino_model.xml")
model.reshape({name: list(array.shape) for name, array in samples[0].items()})
quantized = nncf.quantize(
    model,
    nncf.Dataset(samples),
    subset_size=len(samples),
    model_type=nncf.ModelType.TRANSFORMER,
    advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
)
openvino.save_model(quantized, output / "unet/openvino_model.xml")
