"""Uploads through the real hf_xet client, which is what people with a real account use."""

import pytest
from huggingface_hub import constants

from publisher import events
from publisher.builder import building
from publisher.releaser import PublishError
from tests import fake_builder
from tests.hub import WRITE_TOKEN

pytest.importorskip("hf_xet")


@pytest.fixture
def site(workplace, hub, hub_site, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    return hub_site


@pytest.mark.parametrize("version_2", [False, True])
def test_releases_come_back_whole_and_shared_files_go_up_once(site, hub, version_2):
    hub.xet_v2 = hub.hides_sha256 = version_2
    site.publish(1), site.publish(2, ["fp32-cpu", "fp16-cuda"])
    site.run("rollback", "acme/demo:fp32-cpu")

    assert (site.served(), site.served(":fp16-cuda")) == (1, 2)
    assert hub.requests("upload") == []
    # Five weights files and three graphs. A repository with no SHA-256 cannot say which it has.
    assert version_2 or len(hub.requests("xet_token")) == 8
    # One text encoder, two UNets and two decoders, of 50 kB each.
    assert 250_000 < sum(request.received for request in hub.requests("xet_xorb")) < 260_000
    assert WRITE_TOKEN not in {request.token for request in hub.requests("xet_xorb", "xet_shard")}


@pytest.mark.slow
def test_a_slow_file_reports_progress_and_is_not_taken_for_stalled(site, hub, monkeypatch):
    monkeypatch.setenv("FAKE_SIZE", "40000000")
    monkeypatch.setenv("PUBLISHER_TIMEOUT", "1.5")
    amounts = []

    def note(event):
        if isinstance(event, events.Advanced) and event.step.label.startswith("Uploading"):
            amounts.append((event.amount, event.step.total))

    hub.bytes_per_second = 20_000_000
    with events.listening(note):
        site.publish()
    assert len(hub.requests("xet_xorb")) == 6
    assert sum(amount for amount, _ in amounts) == amounts[0][1]
    assert max(amount for amount, _ in amounts) < 20_000_000


@pytest.mark.parametrize("route", ["xet_xorb", "xet_shard"])
def test_a_stall_is_given_up_and_repeated_three_times_at_most(site, hub, monkeypatch, route):
    monkeypatch.setenv("PUBLISHER_TIMEOUT", "1")
    hub.inject(route, "stall", times=None)
    with pytest.raises(PublishError, match="stalled 3 times"):
        site.publish()
    assert len(hub.requests(route)) == 3

    hub.fault = None
    hub.inject(route, "stall")
    site.publish()
    assert site.served() == 1


def test_an_outage_gets_six_attempts_on_each_of_two_routes(site, hub, monkeypatch):
    monkeypatch.setenv("PUBLISHER_TIMEOUT", "4")
    hub.inject("xet_xorb", 503, times=None), hub.inject("xet_direct", 503, times=None)
    with pytest.raises(PublishError, match=r"Cannot upload to acme/demo.*503") as raised:
        site.publish()
    assert (len(hub.requests("xet_xorb")), len(hub.requests("xet_direct")), site.refs.tags) == (6, 6, {})
    assert hub.signature not in str(raised.value)


def test_a_full_quota_keeps_the_hubs_reason(site, hub):
    hub.quota = -1
    with pytest.raises(PublishError, match="storage limit reached") as raised:
        site.publish()
    assert "HF_TOKEN" not in str(raised.value)
    assert len(hub.requests("xet_token")) == 1


@pytest.mark.parametrize("transfer", ["xet", "xet 2", "lfs", "lfs in parts"])
def test_a_file_that_is_damaged_after_its_check_is_not_released(site, hub, monkeypatch, transfer):
    def damaged(*arguments, **options):
        for tag, bundle in fake_builder.build_bundles(*arguments, **options):
            with bundle.contents["unet/weights.pb"].open("r+b") as file:
                file.write(b"damage")
            yield tag, bundle

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", transfer.startswith("lfs"))
    hub.xet_v2, hub.part_size = transfer == "xet 2", 20_000 if "parts" in transfer else None
    with monkeypatch.context() as patch:
        patch.setattr(building, "build_bundles", damaged)
        with pytest.raises(PublishError, match=r"unet/weights\.pb is not the file that was built"):
            site.publish()
    assert hub.requests("commit") == []
    site.publish()
    assert site.served() == 1


def test_a_server_that_gives_no_grants_takes_the_bytes_itself(site, hub):
    hub.missing_routes = {"xet_grant"}
    site.publish()
    assert (site.served(), len(hub.requests("xet_direct"))) == (1, 6)
