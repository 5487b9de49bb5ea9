"""A non-commercial or gated model becomes public only by its maintainer's choice."""

from dataclasses import replace

import pytest

import publisher
from publisher.artifact.manifest import Lineage, Origin
from publisher.builder import building
from publisher.errors import CheckError, PublisherError
from publisher.families.known import FAMILIES
from publisher.transport.gating import gated_repos
from tests import fake_builder

PINNED = {"revision": "1" * 40}
GATED = {"repo": "upstream/gated", **PINNED}
RESTRICTED = {
    "licence": ({"license": "cc-by-nc-4.0"}, "cc-by-nc-4.0 is a non-commercial licence"),
    "official": ({"source": {"repo": FAMILIES["flux1-schnell"].repo, **PINNED}}, "FLUX.1-schnell is gated"),
    "fine-tune": (
        {"source": {"repo": "a/b", "family": "flux1-dev", **PINNED}},
        "is a non-commercial licence",
    ),
    "source": ({"source": GATED}, "upstream/gated is gated"),
    "swap": ({"vae": GATED}, "upstream/gated is gated"),
    "lora": ({"loras": [GATED]}, "upstream/gated is gated"),
}
restricted = pytest.mark.parametrize(("fields", "reason"), RESTRICTED.values(), ids=RESTRICTED)


@pytest.fixture
def site(hub_site):
    hub_site.hub.seed("upstream/gated", {"a": b"a"}, gated=True)
    return hub_site


def is_public(site):
    return not site.hub.repos["acme/demo"].private


@restricted
def test_no_default_makes_it_public(site, notices, fields, reason):
    site.write_recipe(**fields)
    site.write_recipe(file="free.yaml", name="free")
    site.write_catalog(["recipe.yaml", "free.yaml"], visibility="public")
    assert [each.status for each in publisher.publish(public=True)] == ["released"] * 2
    assert not is_public(site)
    assert not site.hub.repos["acme/free"].private
    assert any("is made private" in text and reason in text for text in notices)


@restricted
def test_a_public_repository_takes_it_once_that_is_chosen(site, fields, reason):
    site.publish(public=True)
    for dry_run in (True, False):
        with pytest.raises(PublisherError, match=f"acme/demo is public, and .*{reason}.*--public"):
            site.publish(variants=["fp16-cuda"], recipe=fields, dry_run=dry_run)
    assert site.built == ["demo:fp32-cpu"]
    assert site.publish(variants=["fp16-cuda"], recipe=fields, public=True).status == "released"
    assert site.publish(variants=["later"], recipe=fields).status == "released"


def test_naming_the_recipe_with_public_is_the_choice(site):
    site.publish(recipe={"license": "cc-by-nc-4.0"}, public=True)
    assert is_public(site)
    with pytest.raises(PublisherError, match="is public, and upstream/gated is gated"):
        site.publish(2, recipe={"license": "cc-by-nc-4.0", "vae": GATED})


def building_with(monkeypatch, **fields):
    def build_bundles(*arguments, **options):
        for tag, bundle in fake_builder.build_bundles(*arguments, **options):
            yield tag, replace(bundle, manifest=bundle.manifest.model_copy(update=fields))

    monkeypatch.setattr(building, "build_bundles", build_bundles)


def test_a_family_that_shows_only_in_the_build_is_not_uploaded(site, monkeypatch):
    building_with(monkeypatch, family="flux1-dev")
    site.write_recipe()
    site.write_catalog(visibility="public")
    with pytest.raises(PublisherError, match="non-commercial"):
        publisher.publish()
    assert not site.repository.variant_branches()


def test_a_fine_tune_is_recognised_before_its_repository_is_made(site, tiny, monkeypatch):
    failure = {"fp32-cpu": CheckError("Not built")}
    monkeypatch.setattr(building, "build_bundles", lambda *arguments, **options: iter(failure.items()))
    site.write_recipe(source={"path": str(tiny("flux1-dev"))})
    site.write_catalog(visibility="public")
    with pytest.raises(PublisherError, match="Not built"):
        publisher.publish()
    assert not is_public(site)


def test_a_source_that_is_gated_later_needs_the_choice(site, monkeypatch):
    building_with(monkeypatch, gated=())
    site.publish(public=True)
    site.hub.seed("upstream/model", {"a": b"a"}, gated=True)
    with pytest.raises(PublisherError, match="upstream/model is gated"):
        site.publish(2)


@restricted
def test_a_copy_needs_the_choice_too(site, fields, reason):
    publisher.publish(site.write_recipe(**fields), to="staging")
    copy = ["copy", "demo", "--from", "staging", "--to"]
    site.run(*copy, "hf://closed")
    assert site.hub.repos["closed/demo"].private
    site.hub.create("acme/demo")
    for options in ([], ["--all"], ["--dry-run"]):
        assert reason in " ".join(site.run(*copy, site.to, *options, status=1).output.split())
    assert not site.repository.variant_branches()
    site.run(*copy, site.to, "--public")
    assert site.repository.variant_branches() == ["fp32-cpu"]


def test_a_manifest_records_the_gated_sources(site, monkeypatch):
    source, vae, other = (
        Origin(kind="repo", name=f"upstream/{name}", fingerprint="0", **PINNED)
        for name in ("gone", "gated", "new")
    )
    assert gated_repos(Lineage(source=source, vae=vae)) == ("upstream/gated",)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert gated_repos(Lineage(source=vae)) == ("upstream/gated",)
    assert gated_repos(Lineage(source=other)) is None
