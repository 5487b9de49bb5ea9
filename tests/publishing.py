"""Fixtures for tests of publishing: `site` is a maintainer's folder with a registry of either kind."""

import json
import os
import time
import uuid
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from publisher.artifact.verification import verify_folder
from publisher.registry.reference import open_registry
from publisher.registry.repository import Repository
from tests import fake_builder
from tests.bundles import read_tree

# With a namespace and a token, the tests on `any_site` also run in scratch repositories of the real Hub.
_REAL_NAMESPACE = os.environ.get("PUBLISHER_TEST_NAMESPACE")

VARIANTS = {"fp32-cpu": {}, "fp16-cuda": {"precision": "fp16", "target": "cuda"}}


class Site:
    """`hub` is None unless the registry is on the loopback Hub."""

    def __init__(self, to, hub=None, model="demo"):
        self.to, self.hub, self.model = to, hub, model
        self.built = fake_builder.built

    def write_recipe(self, revision=1, variants=("fp32-cpu",), file="recipe.yaml", **fields):
        if not isinstance(variants, dict):
            variants = {tag: VARIANTS.get(tag, {}) for tag in variants}
        source = {"repo": "upstream/model", "revision": f"{revision:040x}"}
        recipe = {"name": self.model, "license": "mit", "source": source, "variants": variants} | fields
        Path(file).write_text(yaml.safe_dump(recipe, sort_keys=False), encoding="utf-8")
        return file

    def write_catalog(self, recipes=("recipe.yaml",), **fields):
        catalog = {"destination": self.to, "recipes": list(recipes)} | fields
        Path("registry.yaml").write_text(yaml.safe_dump(catalog), encoding="utf-8")

    def publish(self, revision=1, variants=("fp32-cpu",), recipe=None, **options):
        """The outcome of the first variant."""
        from publisher import publish

        return publish(self.write_recipe(revision, variants, **recipe or {}), to=self.to, **options)[0]

    def pull(self, suffix=":fp32-cpu", output="out", **options):
        from publisher import pull

        return pull(self.model + suffix, source=self.to, output=output, **options)

    def revision_in(self, folder, among=range(1, 10)):
        """Which revision a folder holds, byte for byte; fails on a mixture."""
        report, files = verify_folder(Path(folder)), read_tree(Path(folder))
        assert report.differences == ()
        precision = report.manifest.variant.precision
        (revision,) = (
            one for one in among if fake_builder.contents_of(one, precision).items() <= files.items()
        )
        return revision

    def served(self, suffix=":fp32-cpu", among=range(1, 10)):
        """The revision that a reader with nothing cached gets."""
        with pytest.MonkeyPatch.context() as patch:
            reader = Path("readers", uuid.uuid4().hex)
            patch.setenv("PUBLISHER_CACHE", str(reader.absolute() / "cache"))
            return self.revision_in(self.pull(suffix, reader / "out"), among)

    @property
    def repository(self):
        return Repository(open_registry(self.to), self.model)

    @property
    def refs(self):
        return self.repository.refs

    def tamper(self, files, branch="fp32-cpu"):
        """Commit as someone other than publisher would; None deletes."""
        from publisher.registry.branch import uploads_of

        changes = dict.fromkeys(files) | uploads_of(
            {path: data for path, data in files.items() if data is not None}
        )
        self.repository.registry.commit(self.model, branch, self.refs.branches[branch], changes, "Edit")

    def blob(self, sha256):
        return self.hub.blobs.path(sha256) if self.hub else Path(self.to, self.model, "blobs", sha256)

    def stored(self):
        """Each stored file and when it was written, to show that none is written twice."""
        return {path.name: path.stat().st_mtime_ns for path in self.blob("x").parent.glob("[0-9a-f]" * 64)}

    def run(self, *arguments, status=0, **options):
        from publisher.cli.main import main

        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--json", status=status).stdout)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """An empty current folder and cache, and the fake builder."""
    from publisher.builder import building
    from publisher.planner import costs

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PUBLISHER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(building, "build_bundles", fake_builder.build_bundles)
    monkeypatch.setattr(costs, "estimate", fake_builder.estimate)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # Slow, and no test cuts the power.
    fake_builder.built.clear()


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that were asked for. They are cut short."""
    asked, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (asked.append(seconds), sleep(0.001))[1])
    return asked


@pytest.fixture
def folder_site(workplace, tmp_path):
    return Site(str(tmp_path / "registry"))


@pytest.fixture
def hub_site(workplace, hub, pauses):
    return Site("hf://acme", hub)


@pytest.fixture
def real_hub_site(workplace, monkeypatch):
    from huggingface_hub import HfApi, constants

    monkeypatch.setenv("HF_TOKEN", os.environ["PUBLISHER_TEST_TOKEN"])
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", not os.environ.get("PUBLISHER_TEST_XET"))
    site = Site(f"hf://{_REAL_NAMESPACE}", model=f"publisher-test-{uuid.uuid4().hex[:12]}")
    yield site
    HfApi().delete_repo(f"{_REAL_NAMESPACE}/{site.model}", missing_ok=True)


@pytest.fixture(params=["folder", "hub"])
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture(params=["folder", "hub", *(["real_hub"] if _REAL_NAMESPACE else [])])
def any_site(request):
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture
def notices():
    from publisher import events

    texts = []
    with events.listening(lambda event: isinstance(event, events.Notice) and texts.append(event.text)):
        yield texts
