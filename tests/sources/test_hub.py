import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from publisher import events
from publisher.cache import cache_area, key_of
from publisher.errors import SourceError
from publisher.sources.locations import pinning
from publisher.sources.opening import open_checkpoint
from tests import models
from tests.sources.support import assert_same_weights, opened, original_vae, recipe_of, save

REPO = "acme/model"


def fetched(hub):
    return {request.path.split("/", 5)[5] for request in hub.requests("resolve")}


def test_only_the_needed_files_are_downloaded_and_only_once(remote, tiny):
    remote.page_size = 5
    remote.seed(REPO, tiny("sd15"))
    spare = ["model.ckpt", "unet/diffusion_pytorch_model.bin", "vae/diffusion_pytorch_model.fp16.safetensors"]
    commit = remote.seed(REPO, dict.fromkeys(spare, b"spare") | {"LICENSE.md": b"terms"})
    source, fields = {"repo": REPO, "revision": commit}, {"components": ("unet", "vae_decoder")}
    pinning.pin(recipe_of(source))
    assert not remote.log

    seen = []
    with events.listening(seen.append):
        checkpoint = opened(source, **fields)
    assert_same_weights(checkpoint, opened(tiny("sd15"), **fields))
    assert checkpoint.files["LICENSE.md"] == b"terms"
    weights = {path for path in fetched(remote) if not path.endswith((".json", ".txt", ".md"))}
    assert weights == {f"{name}/{models.DIFFUSERS_WEIGHTS}" for name in ("unet", "vae")}
    label = f"Downloading {REPO}/unet/{models.DIFFUSERS_WEIGHTS}"
    progress = sum(e.amount for e in seen if isinstance(e, events.Advanced) and e.step.label == label)
    assert progress == (tiny("sd15") / "unet" / models.DIFFUSERS_WEIGHTS).stat().st_size

    remote.log.clear()
    opened(source, **fields)
    assert not remote.log


def test_a_branch_is_followed_and_never_served_stale(remote, tiny, tmp_path):
    remote.seed(REPO, tiny("vae"))
    recipe = recipe_of({"repo": REPO})
    lineage = pinning.pin(recipe)
    commit = remote.seed(REPO, models.make_vae(tmp_path, seed=1))
    assert_same_weights(open_checkpoint(recipe, lineage), opened(tiny("vae")))
    assert pinning.pin(recipe).source.revision == commit
    assert_same_weights(opened({"repo": REPO}), opened(tmp_path))
    remote.inject("model_info", 503, times=None)
    with pytest.raises(SourceError, match="answered 503"):
        pinning.pin(recipe)


def test_passing_faults_and_damage_are_overcome(remote, tiny):
    commit = remote.seed(REPO, tiny("vae"))
    remote.inject("model_info", 503)
    remote.inject("tree", 503)
    remote.inject("download", "flip")
    assert_same_weights(opened({"repo": REPO}), opened(tiny("vae")))
    cached = Path(hf_hub_download(REPO, models.DIFFUSERS_WEIGHTS, revision=commit)).resolve()
    cached.chmod(0o644)
    cached.write_bytes(cached.read_bytes()[:-4] + b"rust")
    assert_same_weights(opened({"repo": REPO}), opened(tiny("vae")))


def test_a_file_is_held_to_its_sha256_before_it_is_downloaded(remote, tiny, tmp_path):
    file = save(original_vae(tiny("vae")), tmp_path / "vae.safetensors")
    remote.seed(REPO, {"vae.safetensors": file, "config.json": tiny("vae") / "config.json"})
    source = {"repo": REPO, "file": "vae.safetensors"}
    with pytest.raises(SourceError, match="not the recipe's 000"):
        opened(source | {"sha256": "0" * 64})
    assert not fetched(remote)
    remote.hides_sha256 = True
    assert_same_weights(opened(source), opened(tiny("vae")))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"repo": "acme/gated"}, "is gated. Accept its terms"),
        ({"repo": "acme/gone"}, "no repository acme/gone .* name a mirror"),
        ({"repo": "runwayml/stable-diffusion-v1-5"}, "Use the copy at stable-diffusion-v1-5/"),
        ({"repo": REPO, "revision": "fp16"}, "has no revision fp16"),
        ({"repo": REPO}, "Name one of these in `file`.*a.ckpt, b.ckpt"),
        ({"repo": REPO, "file": "c.ckpt"}, "c.ckpt is missing.*a.ckpt, b.ckpt"),
    ],
)
def test_what_cannot_be_had_says_what_to_do(remote, tiny, source, message):
    remote.seed("acme/gated", tiny("vae"), gated=True)
    remote.seed(REPO, {"a.ckpt": b"a", "b.ckpt": b"b"})
    with pytest.raises(SourceError, match=message):
        opened(source)


def test_a_stalled_listing_times_out_and_is_asked_again(remote, tiny, monkeypatch):
    monkeypatch.setenv("PUBLISHER_TIMEOUT", "0.5")
    commit = remote.seed(REPO, tiny("vae"))
    remote.inject("tree", "stall")
    assert opened({"repo": REPO, "revision": commit}).networks


def test_a_malformed_token_is_not_shown(remote, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "my\x0bsecret\u2026")
    with pytest.raises(SourceError, match="Check HF_TOKEN") as failure:
        opened({"repo": REPO})
    assert "secret" not in str(failure.value)


def test_a_gated_source_builds_once_its_terms_are_accepted(remote, tiny):
    source = {"repo": REPO, "revision": remote.seed(REPO, tiny("vae"), gated=True)}
    with pytest.raises(SourceError, match="is gated"):
        opened(source)
    remote.repos[REPO].gated = False
    assert_same_weights(opened(source), opened(tiny("vae")))

    # Version 0.1.0 kept the listing that it got before.
    memo = cache_area("listings") / key_of(REPO, source["revision"])
    files = json.loads(memo.read_text().partition("\n")[2])["files"]
    masked = {path: [size, sha256 and "*" * 64] for path, (size, sha256) in files.items()}
    memo.write_text(json.dumps([key_of(masked), masked]))
    assert_same_weights(opened(source), opened(tiny("vae")))


def test_a_refused_download_keeps_the_hubs_reason(remote, tiny):
    remote.seed(REPO, tiny("vae"))
    remote.egress_is_spent = True
    with pytest.raises(SourceError, match="used up its downloads"):
        opened({"repo": REPO})
