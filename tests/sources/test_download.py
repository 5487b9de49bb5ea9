import hashlib
import logging
import traceback

import pytest

from publisher import events
from publisher.errors import SourceError
from publisher.sources.locations import pinning
from tests.sources.support import assert_same_weights, opened, original_checkpoint, recipe_of, save


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return save(original_checkpoint(tiny("sd21")), tmp_path_factory.mktemp("link") / "model.safetensors")


@pytest.fixture
def link(remote, tiny, file):
    remote.seed("acme/files", {file.name: file, "page.html": b"<html>Sign in</html>"})
    host = remote.url.replace("://", "://ada:hunter2@")
    url = f"{host}/acme/files/resolve/main/{file.name}?token=hunter2#hunter2"
    return {"url": url, "sha256": hashlib.sha256(file.read_bytes()).hexdigest(), "config": tiny("sd21")}


def test_a_link_is_downloaded_once_and_its_credentials_stay_secret(remote, tiny, link, caplog):
    seen = []
    with caplog.at_level(logging.INFO), events.listening(seen.append):
        checkpoint = opened(link)
    assert_same_weights(checkpoint, opened(tiny("sd21")))
    assert remote.log[0].headers["Authorization"].startswith("Basic ")
    shown = caplog.text + repr(seen) + pinning.pin(recipe_of(link)).model_dump_json()
    assert "model.safetensors" in caplog.text
    assert "hunter2" not in shown
    assert "ada" not in shown
    remote.log.clear()
    opened(link)
    assert not remote.log


def test_a_cut_download_resumes(remote, tiny, link, file):
    remote.inject("download", "cut", times=7)
    assert_same_weights(opened(link), opened(tiny("sd21")))
    assert sum(request.sent for request in remote.requests("download")) == file.stat().st_size


def test_a_later_run_resumes_too(remote, link, file):
    remote.inject("download", "cut")
    remote.inject("resolve", 503, skip=1, times=5)
    with pytest.raises(SourceError, match="answered 503"):
        opened(link)
    opened(link)
    assert sum(request.sent for request in remote.requests("download")) == file.stat().st_size


def test_a_server_without_ranges_starts_over(remote, tiny, link):
    remote.ignores_ranges = True
    remote.inject("download", "cut")
    assert_same_weights(opened(link), opened(tiny("sd21")))


def test_a_damaged_cache_entry_is_replaced(tiny, link, empty_cache):
    opened(link)
    (cached,) = empty_cache.glob("downloads/*/download")
    cached.write_bytes(cached.read_bytes()[:-4] + b"rust")
    assert_same_weights(opened(link), opened(tiny("sd21")))


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("model.safetensors", "flip", "changed or arrived damaged"),
        ("page.html", None, "gave a web page"),
        ("other.safetensors", None, "answered 404"),
    ],
)
def test_a_wrong_download_is_refused_and_not_kept(remote, link, empty_cache, name, fault, message):
    remote.inject("download", fault)
    source = link | {"url": link["url"].replace("model.safetensors", name)}
    with pytest.raises(SourceError, match=message) as failure:
        opened(source)
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))
    assert not list(empty_cache.glob("downloads/*/download"))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://a.org/s/SECRET/my%20mix.safetensors?SECRET#SECRET", "my%20mix.safetensors"),
        ("https://u:SECRET@a.org/SECRET;SECRET/a.ckpt;SECRET", "a.ckpt"),
        ("https://a.org/d/SECRET", "download"),
        ("https://a.org/d/eyJSECRET.SECRET.SECRET", "download"),
    ],
)
def test_of_a_link_only_the_host_and_the_files_name_are_published(url, shown):
    assert (
        pinning.pin(recipe_of({"url": url, "sha256": "a" * 64})).source.name == f"https://a.org/.../{shown}"
    )


def test_a_pause_is_announced_without_the_links_credentials(remote, link, notices):
    remote.inject("resolve", 503), remote.inject("download", "cut")
    opened(link)
    pauses = [text for text in notices if "Trying again" in text]
    assert len(pauses) == 2
    assert "model.safetensors yet: the server answered 503." in pauses[0]
    assert "hunter2" not in "".join(pauses)


def test_a_wait_of_over_ten_minutes_is_not_slept_out(remote, link):
    remote.rate_limit_wait = 3000
    remote.inject("resolve", 429, times=None)
    with pytest.raises(SourceError, match="answered 429"):
        opened(link)
    assert len(remote.requests("resolve")) == 1
