import functools
import os
import shutil
import tempfile
from pathlib import Path

import pytest

pytest_plugins = ["tests.hub.plugin", "tests.publishing"]

_ACCOUNT_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_OIDC_RESOURCE")
_HUB_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "HF_HUB_OFFLINE")

# huggingface_hub reads its environment once, on import, so this cannot wait for a fixture.
_home = Path(tempfile.mkdtemp(prefix="publisher-tests-"))
for _name in (*_ACCOUNT_VARIABLES, *_HUB_VARIABLES):
    os.environ.pop(_name, None)
os.environ |= {
    "HF_HOME": str(_home / "huggingface"),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PUBLISHER_CACHE": str(_home / "cache"),
}
# Threads that spin while they wait for a core take it from the other workers.
if _workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    _threads = str(max(1, (os.cpu_count() or 1) // int(_workers)))
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS"), _threads)


def pytest_unconfigure():
    shutil.rmtree(_home, ignore_errors=True)


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """A cache of the test's own. Other tests share one, so that each graph is traced once."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PUBLISHER_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is the folder of a tiny pipeline, or of a lone VAE for "vae". Copy it to change it."""

    @functools.cache
    def folder_of(family):
        from tests import models, transformer_models

        folder = tmp_path_factory.mktemp("tiny") / family
        if family in transformer_models.PIPELINES:
            return transformer_models.make_pipeline(family, folder)
        return models.make_vae(folder) if family == "vae" else models.make_pipeline(family, folder)

    return folder_of


@pytest.fixture(scope="session")
def controlnet(tmp_path_factory):
    """`controlnet(family)` is the folder of a tiny ControlNet. Keywords override its config."""

    @functools.cache
    def folder_of(family, seed=5, **config):
        from tests import models

        return models.make_controlnet(family, tmp_path_factory.mktemp("controlnet") / "net", seed, **config)

    return folder_of


@pytest.fixture(scope="session")
def flan_t5(tmp_path_factory):
    """A narrow FLUX.1 whose `text_encoder_2` and `tokenizer_2` are the trained flan-t5-base's."""
    from tests import transformer_models

    return transformer_models.make_with_flan_t5(tmp_path_factory.mktemp("flan") / "flux")
