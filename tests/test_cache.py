"""The cache shares its folder with other files and other commands, and stays under its limit."""

import gc
import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import publisher
from publisher.artifact.checksums import has_content
from publisher.builder import building, store
from publisher.cache_entries import REBUILDABLE, entries_in
from publisher.cli.main import main
from publisher.errors import PublisherError
from publisher.recipe.loader import load_recipe
from publisher.runtime.engines import CompiledGraph
from publisher.sources.locations import pinning
from publisher.sources.locations.hashes import hash_of
from tests import models
from tests.building import write_recipe
from tests.bundles import read_tree
from tests.processes import Command

KEY, SHA256 = "a" * 32, "b" * 64
OTHERS = [
    *(
        "downloads/thesis.pdf",
        f"downloads/{SHA256}",
        f"downloads/{'c' * 64}/data.csv",
        "templates/index.html",
    ),
    *("components/Button/a.tsx", f"components/{KEY}/a.tsx", f"templates/{KEY}", f"hashes/{KEY}"),
    *(
        f"cards/{KEY}",
        f"references/{KEY}.npz",
        f"listings/{KEY}",
        f"archives/{KEY}/2020.zip",
        f"copies/{KEY}/a",
        f"engines/{KEY}/diesel.pdf",
    ),
    *("artifacts/build-12345678/app.apk", "artifacts/.a-12345678.partial/notes", f"pulls/{KEY}.json"),
]


def clean(*options):
    result = CliRunner().invoke(main, ["clean", "cache", "--yes", "--json", *options], catch_exceptions=False)
    return {Path(one["from"]).name: one["items"] for one in json.loads(result.stdout)["removals"]}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, empty_cache):
    monkeypatch.chdir(tmp_path)


def vae_recipe(source):
    return write_recipe(Path(), Path(source).absolute(), {"a": {}})


def test_cleaning_removes_all_of_ours_and_nothing_else(tiny, hub, empty_cache):
    archive = Path(shutil.make_archive("pipeline", "zip", tiny("sd15")))
    hub.seed("acme/files", {"a.zip": archive}), hub.seed("acme/vae", tiny("vae"))
    link = {
        "url": f"{hub.url}/acme/files/resolve/main/a.zip",
        "sha256": hash_of(archive, "sha256"),
    }
    publisher.build(write_recipe(Path(), link, {"a": {}}, components=["text_encoder"]), "out")
    publisher.publish(write_recipe(Path(), {"repo": "acme/vae"}, {"a": {}}))
    pulled = publisher.pull("tiny:a")
    CompiledGraph("unet", KEY, lambda shapes, folder: (folder / "engine").write_text("engine") and dict)({})
    for path in OTHERS:
        (empty_cache / path).parent.mkdir(parents=True, exist_ok=True)
        (empty_cache / path).write_text("mine")

    template = next(entries_in("templates")).path
    os.utime(template, (0, 0))
    assert clean("--unused", "7") == {"templates": [template.name]}
    assert clean().keys() == set(REBUILDABLE) - {"copies"}
    assert pulled.is_dir()
    assert clean("--pulled").keys() == {"artifacts", "pulls"}
    assert read_tree(empty_cache) == dict.fromkeys(OTHERS, b"mine")


@pytest.mark.parametrize("name", ["picture.png", "README.md"])
def test_a_pulled_folder_with_the_users_work_is_kept(tiny, name):
    publisher.publish(vae_recipe(tiny("vae")), check="none")
    file = publisher.pull("tiny:a") / name
    file.write_text("mine")
    clean("--pulled")
    assert file.read_text() == "mine"


def test_a_source_that_keeps_changing_stays_under_the_limit(monkeypatch):
    def entries():
        return [entry for area in REBUILDABLE for entry in entries_in(area)]

    for night in range(4):
        before = {entry.path for entry in entries_in("components")}
        publisher.publish(vae_recipe(models.make_vae(Path("vae"), seed=night)), check="none")
        if night == 0:
            limit, oldest = int(2.5 * sum(entry.size for entry in entries())), entries()
            monkeypatch.setenv("PUBLISHER_CACHE_SIZE", str(limit))
        assert sum(entry.size for entry in entries()) <= limit
        assert len({entry.path for entry in entries_in("components")} - before) == 2
    assert not any(entry.path.exists() for entry in oldest if entry.path.parent.name == "components")

    monkeypatch.setenv("PUBLISHER_CACHE_SIZE", "lots")
    with pytest.raises(PublisherError, match="PUBLISHER_CACHE_SIZE must be a size"):
        publisher.build("recipe.yaml", "out")


def test_other_commands_leave_the_files_that_a_publisher_has_yet_to_send(tiny, monkeypatch):
    recipe = load_recipe(vae_recipe(tiny("vae")))
    bundles = building.build_bundles(recipe, ["a"], pinning.pin(recipe), check="none")
    _, bundle = next(bundles)
    files = {
        file: bundle.manifest.files[path] for path, file in bundle.contents.items() if isinstance(file, Path)
    }

    monkeypatch.setenv("PUBLISHER_CACHE_SIZE", "0")
    publish = ("publish", "recipe.yaml", "--check", "none", "--free-disk")
    for arguments in (publish, (*publish, "--rebuild"), ("clean", "cache", "--yes")):
        assert Command(*arguments, fake=False).wait() == 0
        assert all(has_content(file, entry) for file, entry in files.items())
    store.finish(bundle, free_disk=True)
    assert not any(map(Path.exists, files))


def test_a_killed_command_holds_nothing(tiny, empty_cache, tmp_path):
    command = Command("publish", vae_recipe(tiny("vae")), fake=False, die_at=(1, tmp_path / "registry"))
    assert command.wait() == 137
    command = Command("publish", "recipe.yaml", fake=False, die_at=(4, tmp_path / "registry/tiny"))
    assert (command.wait(), len(list(empty_cache.glob("locks/*.lease")))) == (137, 1)
    clean()
    assert list(empty_cache.glob("components/*")) == []


def test_a_download_that_is_over_the_limit_goes_once_it_is_built(tiny, empty_cache, monkeypatch):
    monkeypatch.setenv("PUBLISHER_CACHE_SIZE", "1MB")
    archive = shutil.make_archive("pipeline", "zip", tiny("sd15"))
    publisher.publish(write_recipe(Path(), archive, {"a": {}}), check="none")
    assert sum(map(len, read_tree(empty_cache).values())) <= 10**6


def test_a_pulled_artifact_stays_while_a_pipeline_has_it(tiny):
    publisher.publish(write_recipe(Path(), tiny("sd15"), {"a": {}}), check="none")
    folder = publisher.pull("tiny:a")
    os.utime(folder, (0, 0))
    publisher.pull("tiny:a", offline=True)
    assert clean("--pulled", "--unused", "30") == {}

    pipeline = publisher.load_pipeline("tiny:a")
    gc.collect()
    assert "artifacts" not in clean("--pulled")
    del pipeline
    gc.collect()
    assert "artifacts" in clean("--pulled")
