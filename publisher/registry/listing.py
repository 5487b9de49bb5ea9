"""What registries hold, for people and for programs."""

from collections.abc import Sequence
from pathlib import Path

from publisher import events
from publisher.artifact.ledger import Release
from publisher.artifact.summary import weights_of
from publisher.errors import RecipeError, RegistryError, VerificationError
from publisher.recipe.names import is_name
from publisher.registry.reference import HUB, Destination, open_registry
from publisher.registry.repository import Repository, Snapshot, locate, variants_of


def repositories_in(models: Sequence[str], source: Destination | None) -> list[Repository]:
    """The named models, or all of the registry's. A lone hf://NAMESPACE is taken as the registry."""
    if (
        len(models) == 1
        and source is None
        and is_name(models[0].removeprefix(HUB))
        and models[0].startswith(HUB)
    ):
        return repositories_in((), models[0])
    if not models:
        registry = open_registry(source)
        if source is not None and not (registry.location.startswith(HUB) or Path(registry.location).is_dir()):
            raise RegistryError(f"There is no folder {registry.location}. For the Hub, write hf://NAMESPACE.")
        repositories = [Repository(registry, model) for model in registry.models()]
        registry.each(Repository.refresh, repositories)
        return repositories
    repositories = []
    for text in models:
        repository, reference = locate(text, source)
        if str(reference) != reference.model:
            raise RecipeError(f"Name a model here, not one of its variants: {repository}.")
        repository.require_existing()
        repositories.append(repository)
    return repositories


def list_variants(repositories: list[Repository]) -> list[tuple[Snapshot, list[str]]]:
    """Each variant with its aliases."""
    heads = variants_of(repositories)
    ours = list(dict.fromkeys(head.repository for head in heads))
    aliases = dict(zip(ours, ours[0].registry.each(_aliases, ours), strict=True)) if ours else {}
    return [(head, aliases[head.repository].get(head.tag, [])) for head in heads]


def _aliases(repository: Repository) -> dict[str, list[str]]:
    by_tag: dict[str, list[str]] = {}
    try:
        for alias, tag in repository.index().aliases.items():
            by_tag.setdefault(tag, []).append(alias)
    except (RegistryError, VerificationError) as error:
        events.notice(str(error))
    return by_tag


def aliases_of(head: Snapshot) -> list[str]:
    return _aliases(head.repository).get(head.tag, [])


def state_of(head: Snapshot, release: Release) -> str:
    if release.removed:
        return "removed"
    if head.ledger.retired:
        return "retired"
    if release.number > head.ledger.current:
        return "rolled back"
    return "current" if release.number == head.ledger.current else ""


def describe(head: Snapshot, aliases: list[str]) -> dict[str, object]:
    release = head.ledger.release
    return {
        "model": head.repository.model,
        "variant": head.tag,
        "reference": f"{head.repository}:{head.tag}@{release.digest}",
        "release": release.number,
        "digest": release.digest,
        "size": release.size,
        "precision": head.manifest.variant.precision,
        "weights": weights_of(head.manifest.variant),
        "target": head.manifest.variant.target,
        "signed": head.ledger.signer is not None,
        "aliases": aliases,
        "history": history_of(head),
    }


def history_of(head: Snapshot) -> list[dict[str, object]]:
    return [
        release.model_dump(mode="json", exclude={"build_keys", "removed"})
        | {"state": state_of(head, release) or "earlier"}
        for release in head.ledger.releases
    ]
