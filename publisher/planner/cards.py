"""The card that a recipe gives a manifest, and whether that is the published one."""

import contextlib
import functools
from pathlib import Path

import xxhash
from pydantic import BaseModel

from publisher import memos
from publisher.artifact.checksums import entry_of
from publisher.artifact.documents import CARD, MANIFEST, encode
from publisher.artifact.manifest import STATED_FIELDS, FileEntry, Manifest
from publisher.cache import key_of
from publisher.planner.selection import SelectedModel

CARDS = "cards"


class _RenderedCard(BaseModel):
    sha256: str


def card_of(model: SelectedModel, manifest: Manifest, repo_id: str | None) -> str:
    from publisher.artifact.card import render_card

    return render_card(manifest, model.recipe.card, repo_id)


def own_card(model: SelectedModel, manifest: Manifest) -> str:
    """The card for the model's own repository."""
    card = card_of(model, manifest, model.repository.registry.repo_id(manifest.name))
    with contextlib.suppress(OSError):
        memos.remember(
            CARDS, _card_key(model, manifest), _RenderedCard(sha256=entry_of(card.encode()).sha256)
        )
    return card


def is_own_card(model: SelectedModel, manifest: Manifest, published: FileEntry | None) -> bool:
    """Importing Jinja and compiling a template is a third of a plan's time, so what it gave is noted."""
    with contextlib.suppress(OSError):
        known = memos.recall(CARDS, _card_key(model, manifest), _RenderedCard)
        if published and known and known.sha256 == published.sha256:
            return True
    return entry_of(own_card(model, manifest).encode()) == published


def has_stated_fields(model: SelectedModel, manifest: Manifest) -> bool:
    return manifest.model_dump(include=STATED_FIELDS) == model.recipe.model_dump(include=STATED_FIELDS)


def description_of(model: SelectedModel, manifest: Manifest) -> tuple[Manifest, dict[str, bytes]]:
    """The documents that a change of the recipe's card, licence or base model alters."""
    documents = {}
    if not has_stated_fields(model, manifest):
        manifest = manifest.model_copy(update=model.recipe.model_dump(include=STATED_FIELDS))
        documents[MANIFEST] = encode(manifest)
    return manifest, documents | {CARD: own_card(model, manifest).encode()}


def _card_key(model: SelectedModel, manifest: Manifest) -> str:
    """Name all that the card depends on."""
    settings = model.recipe.card
    template = settings.template.read_bytes().hex() if settings.template else None
    repo_id = model.repository.registry.repo_id(manifest.name)
    return key_of(_code(), manifest.model_dump_json(), settings.model_dump_json(), template, repo_id)


@functools.cache
def _code() -> str:
    package = Path(__file__).parents[1]
    files = sorted(path for path in package.rglob("*") if path.suffix != ".pyc" and path.is_file())
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in files))
