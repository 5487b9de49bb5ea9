"""What describes a kind of network. Nothing here needs torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from publisher.checkpoint import Network, Tensors
from publisher.families.slots import Role
from publisher.networks.config_fields import ConfigFields, PublicFields
from publisher.schedulers import Config
from publisher.template import GraphSpec

if TYPE_CHECKING:
    from publisher.networks.graph_module import GraphModule
    from publisher.networks.probes import CheckInputs
    from publisher.networks.skeleton import TorchNetwork


@dataclass(frozen=True)
class NetworkKind:
    """`folder` is its package's name, and `classes` are the library's classes that it covers."""

    folder: str
    library: str
    classes: tuple[str, ...]
    fields: type[ConfigFields]
    # The fields of its config that an artifact carries.
    public_fields: PublicFields
    # Gives the tensors of a file the names that the library saves today. It takes the config and class too.
    rename: Callable[[Tensors, Config, str], Tensors] = field(default=lambda tensors, config, name: tensors)
    # Takes the network's own config out of what its config.json may hold.
    own_config: Callable[[Config], Config] = field(default=lambda config: config)
    # The config of a lone file with these tensors, if they are this kind's and tell it. Else None.
    config_of: Callable[[Tensors], Config | None] = field(default=lambda tensors: None)
    # Completes a graph's spec with what only the weights can tell.
    tune: Callable[[GraphSpec, Network], GraphSpec] = field(default=lambda spec, network: spec)

    def settings(self, config: Mapping[str, Any]) -> Any:
        """A config that was checked before, with the library's defaults, as an instance of `fields`."""
        return self.fields.model_construct(**config)

    def _part(self, module: str, name: str) -> Any:
        """Imported on first use, because a build from cached templates needs no torch."""
        return getattr(import_module(f"publisher.networks.{self.folder}.{module}"), name)

    @property
    def torch_network(self) -> "TorchNetwork":
        return self._part("calls", "NETWORK")  # type: ignore[no-any-return]

    @property
    def check_inputs(self) -> Mapping[Role, "CheckInputs"]:
        return self._part("check_inputs", "CHECK_INPUTS")  # type: ignore[no-any-return]

    @property
    def stand_in(self) -> type["GraphModule"]:
        return self._part("stand_in", "STAND_IN")  # type: ignore[no-any-return]
