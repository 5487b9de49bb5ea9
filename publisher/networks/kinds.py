"""Finds the kinds of network: each folder beside this file is one."""

import functools
import pkgutil
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from publisher.errors import SourceError
from publisher.networks.kind import NetworkKind


@functools.cache
def all_kinds() -> tuple[NetworkKind, ...]:
    folders = (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.ispkg)
    return tuple(import_module(f"publisher.networks.{folder}.declaration").KIND for folder in folders)


def kind_of(class_name: str) -> NetworkKind:
    for kind in all_kinds():
        if class_name in kind.classes:
            return kind
    raise SourceError(f"This publisher has no network of the class {class_name[:100]}.")


def settings_of(class_name: str, config: Mapping[str, Any]) -> Any:
    """The config's fields as attributes, with the library's defaults for those that it lacks."""
    return kind_of(class_name).settings(config)
