"""The entry points, and the one place where a failure becomes a message and an exit status."""

import atexit
import copy
import gc
import io
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from publisher.cli.progress import showing_events
from publisher.cli.render import print_error
from publisher.errors import PublisherError

_INTERRUPTED = 130
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


@contextmanager
def _error_boundary() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A Windows pipe takes a legacy code page, which cannot spell every prompt or path.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with showing_events():
            yield
    except BrokenPipeError:
        raise  # click ends quietly when the reader has gone.
    except (PublisherError, OSError, MemoryError) as error:
        if os.environ.get("PUBLISHER_DEBUG"):
            raise
        print_error(_describe(error))
        sys.exit(1)
    except KeyboardInterrupt:
        print_error("Interrupted. Run the command again to finish the job.")
        sys.exit(_INTERRUPTED)


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, or use a machine with more."
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _spare_the_collector() -> None:
    """Importing torch makes many lasting objects, and going over them time and again takes a second."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


class _Commands(click.Group):
    """Command `foo` is `command` in publisher/cli/foo.py, imported only when it is wanted."""

    def _modules(self) -> list[str]:
        return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in sorted(self._modules()) if self.load(name)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = self.load(cmd_name)
        if command is None:
            # click suggests near names from `commands`.
            self.commands = {name: found for name in self._modules() if (found := self.load(name))}
        return command

    def load(self, name: str) -> click.Command | None:
        if name not in self._modules():
            return None
        command: click.Command | None = getattr(import_module(f"publisher.cli.{name}"), "command", None)
        if command:
            command.name = name
        return command

    def invoke(self, ctx: click.Context) -> Any:
        _spare_the_collector()
        with _error_boundary():
            return super().invoke(ctx)


@click.group("publisher", cls=_Commands, context_settings=_SETTINGS)
@click.version_option(package_name="publisher")
def main() -> None:
    """Build, check and publish Stable Diffusion for ONNX Runtime and OpenVINO.

    \b
    Examples:
      publisher init sd15
      publish sd15.yaml --variant fp16-cuda --to hf://acme
      publisher pull acme/sd15-onnx --auto -o sd15
      publisher generate sd15 --prompt "a lighthouse at dusk" -o lighthouse.png
    """


def publish_main() -> None:
    """`publish`: the same command as `publisher publish`."""
    _spare_the_collector()
    command = copy.copy(import_module("publisher.cli.publish").command)
    command.callback = _error_boundary()(command.callback)
    command.main(prog_name="publish", **_SETTINGS)
