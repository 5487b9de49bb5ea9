"""The loopback Hub answers the real client, which tests of other layers rely on."""

import pytest
from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from tests.bundles import read_tree

FILES = {"config.json": b"{}", "unet/a b.safetensors": b"weights" * 1000}


def test_a_seeded_repository_downloads(hub, tmp_path):
    hub.page_size = 1
    commit = hub.seed("acme/source", FILES)
    snapshot_download("acme/source", revision=commit, local_dir=tmp_path)

    assert FILES.items() <= read_tree(tmp_path).items()
    assert HfApi().model_info("acme/source").sha == commit


def test_gated_and_missing_repositories_are_refused(hub):
    hub.seed("acme/gated", FILES, gated=True)
    with pytest.raises(GatedRepoError):
        hf_hub_download("acme/gated", "config.json")
    with pytest.raises(RepositoryNotFoundError):
        hf_hub_download("acme/gone", "config.json")
