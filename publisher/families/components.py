"""Finds a component's role and network by its name. A component is one graph of an artifact."""

from collections.abc import Iterable

from publisher.families.slots import CONTROLNETS, SLOTS, Role, Slot

# The roles of the graphs that run at every step of a picture.
STEP_ROLES: tuple[Role, ...] = ("denoiser", "controlled_denoiser", "control")
# The components that a source has by itself, each with the network that it is made from.
NETWORK_OF = {
    name: slot.name
    for slot in SLOTS.values()
    for role, name in slot.components.items()
    if role != "controlled_denoiser"
}
TOKENIZER_OF = {slot.name: slot.tokenizer for slot in SLOTS.values() if slot.tokenizer}

_CONTROL_PREFIX = CONTROLNETS.components["control"]


def control_component(name: str) -> str:
    """The component, and the network, of the ControlNet that a recipe gives this name."""
    return _CONTROL_PREFIX + name


def control_names(components: Iterable[str]) -> list[str]:
    """The recipe's names for the ControlNets among the components."""
    return [name.removeprefix(_CONTROL_PREFIX) for name in with_role(components, "control")]


def slot_of(name: str) -> Slot | None:
    """The slot of a network or a component. None for a name that only a newer publisher knows."""
    if name.startswith(_CONTROL_PREFIX):
        return CONTROLNETS
    return next((slot for slot in SLOTS.values() if name in (slot.name, *slot.components.values())), None)


def network_of(component: str) -> str:
    slot = slot_of(component)
    return slot.name if slot and slot is not CONTROLNETS else component


def role_of(component: str) -> Role | None:
    slot = slot_of(component)
    if slot is CONTROLNETS:
        return "control"
    return next((role for role, name in slot.components.items() if name == component), None) if slot else None


def with_role(components: Iterable[str], *roles: Role) -> list[str]:
    """Those of the components that have one of the roles."""
    return [name for name in components if role_of(name) in roles]


def component_of(network: str, role: Role) -> str:
    """The name of the network's graph that has this role."""
    return network if role == "control" else SLOTS[network].components[role]


def components_for(networks: Iterable[str]) -> list[str]:
    """The components that are made from these networks, in the order in which they are built."""
    networks = list(networks)
    own = [name for name, network in NETWORK_OF.items() if network in networks]
    controls = with_role(networks, "control")
    denoisers = with_role(own, "denoiser") if controls else []
    return own + controls + [component_of(NETWORK_OF[name], "controlled_denoiser") for name in denoisers]


def recipe_name(component: str) -> str:
    """The word by which a recipe gives the component a setting.

    A controlled denoiser shares the plain one's weights, and so its settings.
    """
    slot, role = slot_of(component), role_of(component)
    if slot and role == "controlled_denoiser":
        return slot.components["denoiser"]
    return CONTROLNETS.name if role == "control" else component
