"""References, and the registries that they are looked up in."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from publisher.errors import RecipeError
from publisher.recipe.catalog import CATALOG_FILE, load_catalog
from publisher.recipe.names import name_problem, tag_problem
from publisher.registry.folder import FolderRegistry
from publisher.registry.interface import Registry

Destination = str | os.PathLike[str]

HUB = "hf://"
DEFAULT_FOLDER = "registry"
_FORM = re.compile(
    r"((?P<namespace>[^/:@]+)/)?(?P<model>[^/:@]+)"
    r"(:(?P<tag>[^/:@]+?)(\.r(?P<number>[0-9]{1,9}))?)?(@(?P<digest>.*))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Reference:
    """[NAMESPACE/]MODEL[:TAG[.rNUMBER]][@sha256:DIGEST]; `tag` is a variant or an alias."""

    model: str
    tag: str | None = None
    number: int | None = None
    digest: str | None = None
    namespace: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _FORM.fullmatch(text.strip().removeprefix(HUB)) if len(text) < 500 else None
        if match is None:
            raise RecipeError(
                f"{text[:200]!r} is not a reference. Write [NAMESPACE/]MODEL[:TAG[.rN]][@sha256:DIGEST], "
                "such as acme/sd15-onnx:fp16-cuda."
            )
        for part, problem_of in (("namespace", name_problem), ("model", name_problem), ("tag", tag_problem)):
            if match[part] and (problem := problem_of(match[part])):
                raise RecipeError(f"{text!r} is not a reference. In its {part}, {problem}.")
        digest = match["digest"] and match["digest"].lower()
        if digest is not None and not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            raise RecipeError(f"{text!r} is not a reference. A digest is sha256: and 64 hexadecimal digits.")
        number = int(match["number"]) if match["number"] else None
        return cls(match["model"], match["tag"], number, digest, match["namespace"])

    def __str__(self) -> str:
        parts = (
            self.namespace and f"{self.namespace}/",
            self.model,
            self.tag and f":{self.tag}",
            None if self.number is None else f".r{self.number}",
            self.digest and f"@{self.digest}",
        )
        return "".join(filter(None, parts))


def release_tag(tag: str, number: int) -> str:
    return f"{tag}.r{number}"


def default_destination() -> str:
    """That of the current folder's catalogue, or else the folder `registry`."""
    return load_catalog().destination if Path(CATALOG_FILE).is_file() else DEFAULT_FOLDER


def open_registry(destination: Destination | None = None) -> Registry:
    """Touches nothing yet."""
    given = os.fspath(default_destination() if destination is None else destination)
    if given.lower().startswith(HUB):
        namespace = given[len(HUB) :].removesuffix("/")
        if problem := name_problem(namespace):
            raise RecipeError(f"{given!r} is not hf://NAMESPACE, a user or an organisation alone: {problem}.")
        from publisher.registry.hub import HubRegistry

        return HubRegistry(namespace)
    if not given.strip() or "://" in given or given.lower().startswith("hf:"):
        # The text is not repeated, since an address may hold credentials.
        raise RecipeError("A registry is a folder or hf://NAMESPACE, such as ./registry or hf://acme.")
    return FolderRegistry(Path(os.path.expanduser(given)))  # noqa: PTH111


def registry_of(reference: Reference, source: Destination | None) -> Registry:
    """A namespace means the Hub, unless `source` is a folder: a mirror answers to the original's names."""
    if reference.namespace is None:
        return open_registry(source)
    named = HUB + reference.namespace
    registry = open_registry(named if source is None else source)
    if registry.repo_id(reference.model) and registry.location.lower() != named.lower():
        raise RecipeError(f"{reference} is in {named}, not in {registry.location}. Leave out one of the two.")
    return registry
