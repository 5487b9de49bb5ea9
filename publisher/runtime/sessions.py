"""onnxruntime sessions that run on the target's provider, or fail and say why."""

import functools
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from publisher.errors import PublisherError
from publisher.targets.target import Target

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
# Where the nodes that a provider turns down should go before the CPU.
_SECOND_CHOICES = {"TensorrtExecutionProvider": [CUDA_PROVIDER]}
# OpenVINO's provider option that names its device, such as GPU.
DEVICE_OPTION = "device_type"
_ERRORS_ONLY, _FATAL_ONLY = 3, 4
# y = Relu(x), serialized: the least that shows whether a provider finds its libraries and a device.
_PROBE = bytes.fromhex(
    "08073a330a0c0a0178120179220452656c751201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a02080142040a00100e"
)


class ProviderError(PublisherError):
    """A graph cannot be loaded or run on its provider."""


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """onnxruntime's native code turns Ctrl-C into an ordinary error, which would pass for a lost device."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or handler is None:
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def import_onnxruntime(package: str = "onnxruntime") -> Any:
    if find_spec("onnxruntime") is None:
        raise ProviderError(f"onnxruntime is not installed: pip install {package}")
    with _deferring_interrupts():
        return import_module("onnxruntime")


@functools.cache
def installed_version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def _uses_plugin(target: Target) -> bool:
    """A provider that is built in keeps its plugin from loading."""
    is_built_in = target.older_package and installed_version(target.older_package)
    return target.is_plugin and not is_built_in and find_spec(target.package.replace("-", "_")) is not None


@functools.cache
def _register_plugin(provider: str, package: str) -> None:
    onnxruntime, library = import_onnxruntime(), import_module(package.replace("-", "_")).get_library_path()
    if not any(device.ep_name == provider for device in onnxruntime.get_ep_devices()):
        # Some plugins name their provider as they are registered.
        onnxruntime.register_execution_provider_library(provider, library)


def _plugin_devices(target: Target) -> dict[str, Any]:
    """By OpenVINO's name for each, or else by its number. Empty if the provider is no plugin here."""
    if not _uses_plugin(target):
        return {}
    onnxruntime = import_onnxruntime()
    _register_plugin(target.provider, target.package)
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == target.provider]
    if not devices:
        advice = f" On other makers' hardware, use {target.older_package}." if target.older_package else ""
        raise ProviderError(
            f"{target.package} is installed, but it finds no device. Check the driver.{advice}"
        )
    return {device.ep_metadata.get("ov_device", str(at)): device for at, device in enumerate(devices)}


def openvino_provider_devices(target: Target) -> list[str]:
    """The devices that OpenVINO's provider sees. It must be installed."""
    built_in = import_onnxruntime().capi._pybind_state
    return list(_plugin_devices(target)) or list(built_in.get_available_openvino_device_ids())


@functools.cache
def _preload_cuda_libraries() -> None:
    # Finds the CUDA and cuDNN libraries that pip installed, which are on no search path.
    if preload := getattr(import_onnxruntime(), "preload_dlls", None):
        preload()


def _start(model: Path | bytes, target: Target, options: Any, provider_options: Mapping[str, str]) -> Any:
    onnxruntime = import_onnxruntime(target.package)
    for name, value in target.session_options.items():
        setattr(options, name, value)
    settings = {**target.provider_options, **provider_options}
    providers: list[Any] | None = None
    if devices := _plugin_devices(target):
        usual = devices.get("CPU") or next(iter(devices.values()))
        options.add_provider_for_devices([devices.get(settings.pop(DEVICE_OPTION, ""), usual)], settings)
    elif target.provider in onnxruntime.get_available_providers():
        providers = [(target.provider, settings), *_SECOND_CHOICES.get(target.provider, [])]
        if CUDA_PROVIDER in (target.provider, *providers[1:]):
            _preload_cuda_libraries()
    else:
        raise ProviderError(
            f"This onnxruntime has no {target.provider}, which the {target.name} target needs: "
            f"{'' if target.is_plugin else 'uninstall it, then '}pip install {target.package}"
        )
    session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
    session.disable_fallback()
    if target.provider not in session.get_providers():
        raise ProviderError(
            f"{target.provider} is installed but did not start, and the graph would run on the CPU. "
            "Check the device's driver and the libraries that the provider needs."
        )
    return session


def open_session(
    model: Path | bytes,
    target: Target,
    options: Any = None,
    provider_options: Mapping[str, str] | None = None,
) -> Any:
    """An InferenceSession. `options` is a SessionOptions that no other session has used."""
    onnxruntime = import_onnxruntime(target.package)
    if options is None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ERRORS_ONLY
    accelerated = target.provider != CPU_PROVIDER
    recorded = accelerated and hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info")
    if recorded:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    name = model if isinstance(model, Path) else "the graph"
    try:
        session = _start(model, target, options, provider_options or {})
    except (ProviderError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise ProviderError(
            f"onnxruntime {onnxruntime.__version__} cannot load {name} on {target.provider}: {error}"
        ) from error
    if recorded and {part.ep_name for part in session.get_provider_graph_assignment_info()} == {CPU_PROVIDER}:
        raise ProviderError(f"{target.provider} took no node of {name}, which would run wholly on the CPU.")
    return session


_obstacles: dict[tuple[str, str], str | None] = {}


def obstacle(target: Target) -> str | None:
    """Why no session can start on this target here, with what to install; None if one can."""
    key = (target.name, target.provider)
    if key not in _obstacles:
        try:
            options = import_onnxruntime(target.package).SessionOptions()
            options.log_severity_level = _FATAL_ONLY
            with _deferring_interrupts():
                _start(_PROBE, target, options, {})
            _obstacles[key] = None
        except ProviderError as error:
            _obstacles[key] = str(error)
        except Exception as error:
            _obstacles[key] = f"{target.provider} is installed but does not start: {error}"
    return _obstacles[key]


def is_available(target: Target) -> bool:
    """A provider that is listed may still lack a device or its libraries, so this starts a session."""
    return obstacle(target) is None
