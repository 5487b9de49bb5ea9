"""The `hub` fixture."""

import pytest

from tests.hub import Hub


def point_at(url, set_attribute=setattr):
    """For a process in which huggingface_hub has read HF_ENDPOINT already."""
    from huggingface_hub import constants, hf_api

    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    set_attribute(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    set_attribute(constants, "ENDPOINT", url)
    set_attribute(hf_api.api, "endpoint", url)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty Hub, which this process and its children use with a write token."""
    from huggingface_hub import close_session

    with Hub(tmp_path_factory.mktemp("hub")) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        point_at(server.url, monkeypatch.setattr)
        yield server
        close_session()
