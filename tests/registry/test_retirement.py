"""How variants end, and how several step back at once."""

import shlex
from unittest.mock import Mock

import pytest

from publisher import publish
from publisher.errors import RegistryError
from publisher.releaser import PublishError


def run(site, *arguments, **options):
    return site.run(*arguments, "--from", site.to, **options)


def listed(site):
    return {entry["variant"]: entry["release"] for entry in site.json("list", "--from", site.to)}


def test_a_retired_variant_is_no_longer_offered_and_its_releases_stay_until_cleaned(site):
    site.publish(1, ["a-old", "new"])
    digest = site.publish(2, ["a-old"]).digest
    site.write_recipe(1, ["new"])
    plan = site.json("plan", "recipe.yaml", "--to", site.to)
    assert [(one["variant"], one["action"]) for one in plan] == [("new", "skip"), ("a-old", "dropped")]

    run(site, "retire", "demo:a-old", input="n\n", status=1), run(site, "retire", "demo:a-old", "--dry-run")
    assert site.revision_in(site.pull("", auto=True)) == 2
    run(site, "retire", "demo:a-old", "--replaced-by", "new", "--yes")
    assert listed(site) == {"new": 1}
    assert len(site.json("plan", "recipe.yaml", "--to", site.to)) == 1
    assert b"a-old" not in site.repository.read(site.refs.branches["main"], "README.md")
    assert site.revision_in(site.pull("", auto=True)) == site.served("") == 1
    with pytest.raises(RegistryError, match=r"a-old was retired on .*demo:new replaces it"):
        site.pull(":a-old")
    pins = (":a-old.r1", ":a-old.r2", f":a-old@{digest}", f"@{digest}")
    assert [site.served(pin) for pin in pins] == [1, 2, 2, 2]
    assert "retired" in run(site, "show", "demo:a-old.r2").stdout

    weights = site.repository.release(site.repository.head("a-old"), 2).files["unet/weights.pb"].sha256
    run(site, "clean", "releases", "--yes")
    assert list(site.refs.tags) == ["new.r1"]
    assert site.blob(weights).exists() == bool(site.hub)
    with pytest.raises(RegistryError, match=r"r2 was removed.*demo:new replaces it"):
        site.pull(":a-old.r2")
    assert site.served(":new") == 1


def test_the_replacement_of_a_replacement_is_named(site):
    site.publish(1, ["a", "b", "c", "d"])
    run(site, "retire", "demo:a", "--replaced-by", "b", "--yes")
    run(site, "retire", "demo:b", "--replaced-by", "c", "--yes")
    assert "demo:c replaces it" in run(site, "pull", "demo:a", status=1).output
    run(site, "retire", "demo:c", "--yes")
    assert "Choose from: d." in run(site, "pull", "demo:a", status=1).output
    for replacement, cause in (
        ("d", "cannot replace itself"),
        ("a", "was retired"),
        ("x", "has no variant x"),
    ):
        assert cause in run(site, "retire", "demo:d", "--replaced-by", replacement, "--yes", status=1).output
    run(site, "retire", "demo:d", "--yes")
    assert listed(site) == {}


@pytest.mark.parametrize("cleaned", [False, True])
def test_only_naming_it_offers_a_retired_variant_again(site, cleaned):
    site.publish(1, ["a", "b"])
    run(site, "retire", "demo:a", "--yes")
    if cleaned:
        run(site, "clean", "releases", "--yes")
    assert site.publish(2, ["a", "b"], rebuild=True).status == "unchanged"
    assert listed(site) == {"b": 2}
    (outcome,) = publish(site.write_recipe(1, ["a", "b"]), to=site.to, variants="a")
    assert (outcome.status, outcome.release, site.served(":a")) == ("released", 2, 1)


def test_a_rollback_offers_it_again(site):
    site.publish(1, ["a", "b"])
    run(site, "retire", "demo:a", "--yes")
    assert "offered again" in run(site, "rollback", "demo:a.r1").stdout
    assert (listed(site), site.served(":a")) == ({"a": 1, "b": 1}, 1)


def test_aliases_move_to_the_replacement(site):
    site.write_recipe(1, ["a", "b"])
    site.write_catalog(aliases={"demo": {"default": "a"}})
    publish()
    assert "is an alias" in run(site, "retire", "demo:default", "--yes", status=1).output
    assert "Pulls by default will fail" in run(site, "retire", "demo:a", "--dry-run").stderr
    run(site, "retire", "demo:a", "--replaced-by", "b", "--yes")
    publish()
    site.write_catalog(aliases={"demo": {"default": "b", "best": "b"}})
    assert publish(dry_run=True)[-1].files[:2] == ("README.md", "publisher.json")
    assert site.repository.index().aliases == {"default": "b"}


def test_no_name_means_both_a_variant_and_an_alias(site):
    site.publish(1, ["base"])
    site.write_recipe(2, ["new"])
    site.write_catalog(aliases={"demo": {"base": "new"}})
    with pytest.raises(PublishError, match=r"demo:base.* --replaced-by new"):
        publish()
    assert site.repository.index().aliases == {}
    run(site, "retire", "demo:base", "--replaced-by", "new", "--yes")
    publish()
    assert (site.served(":base"), site.served(":base.r1")) == (2, 1)

    with pytest.raises(PublishError, match="base is an alias of new"):
        publish(site.write_recipe(3, ["Base"], "other.yaml"), to=site.to)
    assert "is an alias" in run(site, "rollback", "demo:base.r1", status=1).output


def test_a_variant_that_is_respelled_needs_the_old_one_retired(site):
    site.publish(1, ["FP32-cpu"])
    with pytest.raises(PublishError, match=r"differs only in case.*retire \S*demo:FP32-cpu"):
        site.publish(2)
    run(site, "retire", "demo:FP32-cpu", "--yes")
    site.publish(2)
    assert site.revision_in(site.pull("", auto=True)) == 2


def test_a_pattern_or_a_whole_model_steps_back_once_however_it_is_interrupted(site):
    for revision in (1, 2, 3):
        site.publish(revision, ["a1", "a2", "b"])
    site.publish(3, ["young"])
    run(site, "rollback", "demo", "--dry-run")
    assert [move["release"] for move in site.json("rollback", "demo:A*", "--from", site.to)] == [2, 2]
    assert listed(site) == {"a1": 2, "a2": 2, "b": 3, "young": 1}
    run(site, "rollback", "demo")
    assert listed(site) == {"a1": 2, "a2": 2, "b": 2, "young": 1}
    run(site, "rollback", "demo")
    assert [site.served(f":{tag}") for tag in listed(site)] == [1, 1, 1, 3]
    assert "has an earlier release" in run(site, "rollback", "demo", status=1).output
    assert "has no variant x*" in run(site, "rollback", "demo:x*", status=1).output


@pytest.mark.parametrize("ref", ["demo", "demo:a"])
def test_a_rollback_that_failed_at_the_overview_is_only_finished(site, monkeypatch, ref):
    for revision in (1, 2, 3):
        site.publish(revision, ["a"])
    with monkeypatch.context() as patch:
        patch.setattr("publisher.registry.overview._outdated", Mock(side_effect=RegistryError("refused")))
        run(site, "rollback", ref, status=1)
    for release in (2, 1):
        run(site, "rollback", ref)
        assert listed(site) == {"a": release}


def test_a_suggested_command_names_its_registry(hub_site):
    hub_site.write_recipe(1, ["a", "b"]), hub_site.write_catalog()
    publish(), publish(to="my staging")
    hub_site.write_recipe(1, ["a"])
    reason = hub_site.json("plan", "--to", "my staging")[-1]["reason"]
    hub_site.run(*shlex.split(reason.split("`")[1])[1:], "--yes")
    assert (len(listed(hub_site)), len(hub_site.json("list", "--from", "my staging"))) == (2, 1)


def test_a_copy_of_everything_undoes_no_retirement(site):
    site.publish(1, ["a", "b", "c"])
    run(site, "copy", "demo", "--all", "--to", "mirror")
    run(site, "retire", "demo:a", "--yes"), site.run("retire", "demo:b", "--from", "mirror", "--yes")
    assert "retire demo:a --from" in run(site, "copy", "demo", "--all", "--to", "mirror").stderr
    assert [entry["variant"] for entry in site.json("list", "--from", "mirror")] == ["a", "c"]
