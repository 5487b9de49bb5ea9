"""Build, check and publish Stable Diffusion for ONNX Runtime and OpenVINO."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from publisher.errors import PublisherError

if TYPE_CHECKING:
    from publisher.builder.building import build
    from publisher.generator import load_pipeline
    from publisher.puller.pulling import pull
    from publisher.releaser import publish

__all__ = ["PublisherError", "build", "load_pipeline", "publish", "pull"]

# Both runtimes report usage to their makers unless told otherwise before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

# Imported on first use, so that the command line starts fast and the base install needs no torch.
_HOMES = {
    "build": "builder.building",
    "load_pipeline": "generator",
    "publish": "releaser",
    "pull": "puller.pulling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'publisher' has no attribute {name!r}")
    return getattr(import_module(f"publisher.{_HOMES[name]}"), name)
