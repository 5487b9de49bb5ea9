"""Finds a component's role and network by its name. A component is one graph of an artifact."""

from collections.abc import Iterable

from publisher.families.slots import SLOTS, Role, Slot

# The components that a source can have, each with the network that it is made from.
NETWORK_OF = {name: slot.name for slot in SLOTS.values() for name in slot.components.values()}
TOKENIZER_OF = {slot.name: slot.tokenizer for slot in SLOTS.values() if slot.tokenizer}


def slot_of(name: str) -> Slot | None:
    """The slot of a network or a component. None for a name that only a newer publisher knows."""
    return SLOTS.get(NETWORK_OF.get(name, name))


def network_of(component: str) -> str:
    slot = slot_of(component)
    return slot.name if slot else component


def role_of(component: str) -> Role | None:
    slot = slot_of(component)
    return next((role for role, name in slot.components.items() if name == component), None) if slot else None


def with_role(components: Iterable[str], *roles: Role) -> list[str]:
    """Those of the components that have one of the roles."""
    return [name for name in components if role_of(name) in roles]


def network_for(networks: Iterable[str], role: Role) -> str | None:
    """The first of the networks from which a graph with this role is made."""
    return next((name for name in networks if (slot := slot_of(name)) and role in slot.components), None)
