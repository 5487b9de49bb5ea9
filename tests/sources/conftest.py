import pytest
import tenacity
from huggingface_hub import constants

from publisher.sources.locations import link_download


@pytest.fixture
def remote(hub, empty_cache, monkeypatch):
    """The loopback Hub, with nothing cached and no waits between retries."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(empty_cache / "hub"))
    monkeypatch.setattr(link_download.retrying, "wait", tenacity.wait_none())
    return hub
