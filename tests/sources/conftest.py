import pytest
from huggingface_hub import constants

from publisher.transport import retries


@pytest.fixture
def remote(hub, empty_cache, monkeypatch):
    """The loopback Hub, with nothing cached and no waits between retries."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(empty_cache / "hub"))
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    return hub
