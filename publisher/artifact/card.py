"""Model cards: pure functions of manifests and the recipe."""

from collections.abc import Mapping, Sequence

from publisher.artifact.manifest import Manifest
from publisher.recipe.spec import Card


def render_card(manifest: Manifest, card: Card, repo_id: str | None = None) -> str:
    head = f"---\nlicense: {manifest.license}\n---\n\n# {repo_id or manifest.name}: {manifest.tag}\n"
    return f"{head}\n{card.text}\n\nDigest: `{manifest.digest}`\n"


def render_overview(manifests: Sequence[Manifest], repo_id: str | None, aliases: Mapping[str, str]) -> str:
    rows = [f"- `{manifest.tag}`: `{manifest.digest}`" for manifest in manifests]
    rows += [f"- `{alias}` is `{tag}`" for alias, tag in aliases.items()]
    return "\n".join([f"# {repo_id or 'Variants'}", "", *rows, ""])
