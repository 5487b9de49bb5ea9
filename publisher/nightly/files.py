"""The workflow and the catalogue that `init --nightly` writes."""

import json
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import yaml

from publisher import events
from publisher.errors import RecipeError
from publisher.recipe.catalog import CATALOG_FILE
from publisher.recipe.loader import recipes_in
from publisher.recipe.names import DEFAULT_ALIAS
from publisher.recipe.spec import Recipe

WORKFLOW_FILE = Path(".github/workflows/nightly.yml")
# The characters are such that an address is plain text in a workflow. Credentials are left out.
_REMOTE = re.compile(
    r"(?:(?:https|ssh)://(?:[^/]*@)?(?P<host>[\w.-]+)/|\w+@(?P<ssh>[\w.-]+):)(?P<path>[\w./-]+)"
)


def workflow_text(source: str, commit: str) -> str:
    template = Path(__file__).with_name("workflow.yml").read_text("utf-8")
    return template.replace("THE_SOURCE", source).replace("THE_COMMIT", commit)


def own_origin() -> tuple[str, str] | None:
    """The https address and the commit that this publisher was installed from, where they are known."""
    with suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
        record = json.loads(metadata.distribution("publisher").read_text("direct_url.json") or "")
        if "vcs_info" in record:
            url, commit = record["url"], record["vcs_info"]["commit_id"]
        else:
            clone = Path(url2pathname(urlsplit(record["url"]).path))
            git = ["git", "--git-dir", str(clone / ".git")]
            # A runner cannot fetch commits that were never pushed.
            url, commit = (
                subprocess.run([*git, *question], capture_output=True, text=True, check=True).stdout.strip()
                for question in (["remote", "get-url", "origin"], ["merge-base", "HEAD", "origin/HEAD"])
            )
        if (remote := _REMOTE.fullmatch(url)) and re.fullmatch("[0-9a-f]{40,64}", commit):
            return f"https://{remote['host'] or remote['ssh']}/{remote['path']}", commit
    return None


def _catalog_text(recipes: dict[str, Recipe]) -> str:
    aliases = {
        recipe.name: {
            DEFAULT_ALIAS: "fp32-cpu" if "fp32-cpu" in recipe.variants else next(iter(recipe.variants))
        }
        for recipe in recipes.values()
    }
    return (
        "# What `publish` and the nightly workflow publish.\n"
        "destination: registry  # a folder, or hf://NAMESPACE; the workflow takes PUBLISH_TO\n"
        "visibility: private  # of new Hub repositories\n"
        "# publisher_url: https://example.org/publisher.git  # where the cards tell people to get publisher\n"
    ) + yaml.safe_dump({"recipes": list(recipes), "aliases": aliases}, sort_keys=False, allow_unicode=True)


def write_nightly(folder: Path, *, force: bool) -> list[Path]:
    """The files that were written. A catalogue that exists is kept, and `force` replaces the workflow."""
    workflow, catalog, files = folder / WORKFLOW_FILE, folder / CATALOG_FILE, {}
    if workflow.exists() and not force:
        raise RecipeError(f"{workflow} exists. Replace it with --force.")
    if not catalog.exists():
        found = recipes_in(folder) | recipes_in(folder / "recipes")
        recipes = {file.relative_to(folder).as_posix(): recipe for file, recipe in found.items()}
        files[catalog] = _catalog_text(recipes)
        if not recipes:
            events.notice(
                f"There is no recipe yet. Write one with `publisher init`, and list it in {catalog}."
            )
        for name in (name for name, recipe in recipes.items() if recipe.source.path):
            events.notice(f"{name} has a local source. Unless the runner has it too, use `repo` or `url`.")
    if (origin := own_origin()) is None:
        origin = "${{ vars.PUBLISHER_SOURCE }}", "${{ vars.PUBLISHER_COMMIT }}"
        events.notice(
            "It is not known where this publisher was installed from. Set the repository variables "
            "PUBLISHER_SOURCE and PUBLISHER_COMMIT to its git address and a commit."
        )
    files[workflow] = workflow_text(*map(json.dumps, origin))
    workflow.parent.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        file.write_text(text, encoding="utf-8")
    return list(files)
