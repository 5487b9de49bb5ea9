"""The failures that a user can act on. Each message names the cause and what to do next."""

from importlib.util import find_spec


class PublisherError(Exception):
    """Base of every expected failure; the command line prints these without a traceback."""


class RecipeError(PublisherError):
    """A recipe, a catalogue or a reference is wrong."""


class SourceError(PublisherError):
    """A checkpoint cannot be found, read or used."""


class BuildError(PublisherError):
    """A graph or its weights cannot be written."""


class CheckError(PublisherError):
    """A built component does not do what its source does."""


class Fault(CheckError):
    """A check failed by more than rounding can explain, so that no other precision would pass it."""


class RegistryError(PublisherError):
    """A registry refused a request, or lacks what was asked for."""


class VerificationError(PublisherError):
    """An artifact's files are not the ones that its manifest or signature names."""


class MissingExtraError(PublisherError):
    """An optional dependency is not installed."""


def require_extra(extra: str, *modules: str) -> None:
    """Give the one-line hint if any of the modules is absent. Imports nothing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtraError(
            f"This needs {', '.join(missing)}: install the `{extra}` extra "
            f"(in a clone: pip install '.[{extra}]')."
        )
