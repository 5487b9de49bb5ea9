"""What the fork server of tests.processes loads once, for all its children."""

import filelock
import httpx2

import publisher.builder.building
import publisher.cli.main
import publisher.puller.pulling
import publisher.registry.hub
import publisher.releaser
from publisher.artifact.card import render_card
from publisher.artifact.front_page import FrontPage, frame_of
from publisher.artifact.summary import Summary
from publisher.build_key import tool_versions
from publisher.code_hashes import all_build_code
from publisher.recipe.loader import load_recipe
from publisher.recipe.spec import Card
from tests.bundles import make_bundle

__all__ = ["publisher"]

filelock.FileLock  # noqa: B018
httpx2.Client().close()
load_recipe("recipes/sd15.yaml")
tool_versions()
all_build_code()
render_card(make_bundle().manifest, Card())
_manifest = make_bundle().manifest
FrontPage([Summary.of(_manifest)], lambda tag: _manifest, None, {}, _manifest.tag).render(
    frame_of(Card(), _manifest, on_hub=False)
)
