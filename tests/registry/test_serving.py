"""What the Hub's main branch holds for tools that name no revision."""

import json

import pytest

from publisher import publish
from tests import fake_builder

REPO, UNET = "acme/demo", "unet/weights.pb"
BOTH = ["fp16-cuda", "fp32-cpu"]


def on_main(hub):
    return {path: hub.read(REPO, path, "main") for path in hub.repos[REPO].at("main").files}


def serves(hub, revision, precision="fp32"):
    return fake_builder.contents_of(revision, precision).items() <= on_main(hub).items()


def test_main_lists_the_weights_that_were_uploaded_once(hub_site, hub):
    hub_site.publish(1)
    assert serves(hub, 1)
    assert sum(request.received for request in hub.requests("upload")) < 3.1 * fake_builder.WEIGHTS_SIZE
    assert hub.requests("download") == []
    assert "This branch holds the files of `fp32-cpu`" in on_main(hub)["README.md"].decode()


def test_it_follows_releases_rollbacks_the_alias_and_retirement(hub_site, hub):
    hub_site.publish(1, BOTH)
    hub_site.publish(2, BOTH)
    assert serves(hub, 2)
    hub_site.run("rollback", f"{REPO}:fp32-cpu")
    assert serves(hub, 1)
    hub_site.write_catalog(aliases={"demo": {"default": "fp16-cuda"}})
    publish()
    assert serves(hub, 2, "fp16")
    hub_site.run("retire", f"{REPO}:fp16-cuda", "--yes")
    assert serves(hub, 1)
    hub_site.run("retire", f"{REPO}:fp32-cpu", "--yes")
    assert on_main(hub).keys() == {".gitattributes", "README.md", "config.json", "publisher.json"}


def test_with_no_default_the_served_variant_stays(hub_site, hub):
    hub_site.publish(1, ["fp16-cuda"])
    hub_site.publish(1, BOTH)
    assert serves(hub, 1, "fp16")


def test_a_repository_from_before_gains_it_with_no_build(hub_site, hub):
    hub_site.publish(1)
    index = json.loads(on_main(hub)["publisher.json"])
    older = json.dumps({name: value for name, value in index.items() if name not in ("served", "frame")})
    added = on_main(hub).keys() - {".gitattributes", "README.md"}
    hub.seed(REPO, dict.fromkeys(added) | {"publisher.json": older.encode()})
    hub_site.publish(1)
    assert serves(hub, 1) and len(hub_site.built) == 1


def test_a_model_that_was_there_is_kept_and_not_mixed_with_ours(hub_site, hub, notices):
    theirs = {"model_index.json": b"{}", "config.json": b"[]", "unet/diffusion_pytorch_model.bin": b"x"}
    hub.seed(REPO, theirs)
    hub_site.publish(1)
    files = on_main(hub)
    assert theirs.items() <= files.items() and UNET not in files
    assert "This branch holds" not in files["README.md"].decode()
    assert any("does not serve fp32-cpu on main" in text and "model_index.json" in text for text in notices)


def test_other_files_do_not_stand_in_the_way(hub_site, hub):
    theirs = {"SHA256SUMS": b"mine", "notes.txt": b"mine"}
    hub.seed(REPO, theirs)
    hub_site.publish(1)
    assert serves(hub, 1)
    hub_site.run("retire", f"{REPO}:fp32-cpu", "--yes")
    assert theirs.items() <= on_main(hub).items()


@pytest.mark.parametrize("command", ["publish", "retire"])
def test_a_file_of_ours_that_someone_replaced_is_theirs(hub_site, hub, command):
    hub_site.publish(1)
    same_size = on_main(hub)[UNET][::-1]
    hub.seed(REPO, {UNET: same_size})
    hub_site.publish(2) if command == "publish" else hub_site.run("retire", f"{REPO}:fp32-cpu", "--yes")
    assert on_main(hub)[UNET] == same_size


def test_a_pull_that_downloads_is_counted_once_and_nothing_else_is(hub_site, hub):
    def counted():
        return [
            request.headers["X-HF-Download-Counter"]
            for request in hub.requests("resolve")
            if request.path.split("/")[5:] == ["config.json"]
        ]

    hub_site.publish(1, BOTH)
    hub_site.publish(2, BOTH)
    hub_site.run("list", "--from", hub_site.to)
    assert counted() == []
    hub_site.pull(":fp16-cuda")
    hub_site.pull(":fp16-cuda")
    assert counted() == ["1"]
