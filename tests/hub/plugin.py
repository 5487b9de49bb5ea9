"""The `hub` fixture."""

import pytest

from tests.hub import Hub


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty Hub, which this process and its children use with a write token."""
    from huggingface_hub import close_session, constants, hf_api

    with Hub(tmp_path_factory.mktemp("hub")) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        # huggingface_hub has read the environment already.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        yield server
        close_session()
