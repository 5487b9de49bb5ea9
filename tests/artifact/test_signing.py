"""With keys. Sigstore needs its public services, so only the way to it is tested."""

import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from publisher.artifact.checksums import entry_of
from publisher.artifact.documents import encode
from publisher.artifact.signing import RequiredSigner, Signer
from publisher.artifact.sigstore import GITHUB_ISSUER
from publisher.errors import PublisherError, VerificationError
from publisher.releaser import PublishError
from tests.bundles import make_bundle

PEM = serialization.Encoding.PEM


def write_key(name, password=None, key=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    protection = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    Path(f"{name}.key").write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, protection))
    Path(f"{name}.pub").write_bytes(
        key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    return Signer(Path(f"{name}.key")), RequiredSigner(Path(f"{name}.pub"))


def test_only_the_required_signer_passes_and_before_any_download(site):
    (signer, required), (_, stranger) = write_key("acme"), write_key("other")
    site.publish()
    with pytest.raises(VerificationError, match="is not signed"):
        site.pull(signer=required)
    assert site.publish(signer=signer).release == 1
    with pytest.raises(VerificationError, match="no valid signature"):
        site.pull(signer=stranger)
    assert not site.hub or site.hub.requests("download") == []

    site.pull(signer=required), site.pull(signer=required, offline=True)
    for subject in (["out"], ["demo", "--from", site.to]):
        assert "signed by" in site.run("verify", *subject, "--signed-by-key", "acme.pub").stdout
        site.run("verify", *subject, "--signed-by-key", "other.pub", status=1)
    site.run("verify", "out", "--signed-by", "", status=1)


def test_a_signature_outlives_a_new_card_a_rollback_and_a_copy(site):
    signer, required = write_key("acme")
    site.publish(1, signer=signer), site.publish(2, signer=signer)
    assert site.publish(2, signer=signer).status == "unchanged"
    assert site.publish(2, recipe={"card": {"text": "New"}}).status == "updated"
    site.pull(signer=required)
    site.run("rollback", "demo:fp32-cpu", "--from", site.to)
    site.run("copy", "demo", "--from", site.to, "--to", "mirror", "--signed-by-key", "acme.pub")
    site.run("pull", "demo", "--from", "mirror", "--signed-by-key", "acme.pub")
    assert len(site.built) == 2


def test_a_signature_is_not_dropped_unasked(folder_site):
    folder_site.publish(1, signer=write_key("acme")[0])
    for change in ({"revision": 2}, {"recipe": {"license": "apache-2.0"}}):
        with pytest.raises(PublishError, match="is signed"):
            folder_site.publish(**change)
    folder_site.publish(2, unsigned=True)
    assert not (folder_site.pull() / "model.sig").exists()


def test_a_signature_fits_no_other_files_and_no_other_name(folder_site):
    signer, required = write_key("acme")
    folder_site.publish(1, signer=signer)
    signature = (folder_site.pull() / "model.sig").read_bytes()
    for documents in ({"model.sig": signature}, {"model.sig": b"{"}):
        with pytest.raises(VerificationError, match="no valid signature"):
            required.check(documents | {"manifest.json": encode(make_bundle(2).manifest)}, "it")

    shutil.copytree("registry/demo", "registry/impostor")
    output = folder_site.run("pull", "impostor", "--signed-by-key", "acme.pub", status=1).output
    assert "holds the files of 'demo:fp32-cpu'" in output


def test_the_librarys_own_command_accepts_a_pulled_folder(folder_site):
    folder_site.publish(signer=write_key("acme")[0])
    folder_site.pull()
    command = [sys.executable, "-m", "model_signing", "verify", "key", "out"]
    subprocess.run([*command, "--signature", "out/model.sig", "--public_key", "acme.pub"], check=True)


def test_an_unusable_key_is_refused_before_the_build(folder_site, monkeypatch):
    protected, required = write_key("acme", b"sesame")
    other_kind, _ = write_key("edwards", key=ed25519.Ed25519PrivateKey.generate())
    for signer in (Signer(protected.key), other_kind, Signer(required.key)):
        with pytest.raises(PublisherError, match="not a usable private key"):
            folder_site.publish(signer=signer)
    assert folder_site.built == []

    monkeypatch.setenv("PUBLISHER_KEY_PASSWORD", "sesame")
    folder_site.publish(signer=protected)
    folder_site.pull(signer=required)


WORKFLOW = "acme/models/.github/workflows/nightly.yml@refs/heads/main"


@pytest.fixture
def github_job(monkeypatch):
    """A job with an identity, whose signatures are made with a key in place of Sigstore's services."""
    from model_signing import signing
    from sigstore import oidc

    claims = {"iss": GITHUB_ISSUER, "aud": "sigstore", "sub": "repo:acme/models", "iat": 1, "exp": 2**33}
    job = types.SimpleNamespace(workflow=WORKFLOW, tokens=[])
    signer, job.required = write_key("stand-in")

    def use_signer(config, identity_token):
        job.tokens.append(identity_token)
        return config.use_elliptic_key_signer(private_key=signer.key)

    def detect():
        return job.workflow and jwt.encode(claims | {"job_workflow_ref": job.workflow}, "k" * 32)

    monkeypatch.setattr(oidc, "detect_credential", detect)
    monkeypatch.setattr(signing.Config, "use_sigstore_signer", use_signer)
    return job


def test_a_release_records_the_workflow_that_signed_it(folder_site, github_job):
    site = folder_site
    site.run("publish", site.write_recipe(), env={"PUBLISHER_SIGSTORE": "true"})
    assert len(github_job.tokens) == 1
    assert f"sigstore https://github.com/{WORKFLOW} from {GITHUB_ISSUER}" in site.run("show", "demo").stdout

    for workflow, action in ((WORKFLOW, "skip"), (None, "skip"), ("other/fork/a.yml@main", "build")):
        github_job.workflow = workflow
        assert site.json("plan", "recipe.yaml", "--sigstore")[0]["action"] == action


def test_a_missing_identity_is_found_before_the_build(folder_site, github_job):
    github_job.workflow = None
    output = folder_site.run("publish", folder_site.write_recipe(), "--sigstore", status=1).output
    assert "id-token: write" in output
    assert folder_site.built == []


@pytest.mark.parametrize("offline", [True, False])
def test_a_sigstore_signature_is_checked_without_its_services(folder_site, github_job, monkeypatch, offline):
    from model_signing import verifying
    from sigstore._internal import tuf

    refreshes, use_verifier = [], verifying.Config.use_sigstore_verifier

    def unreachable(**_):
        refreshes.append(1)
        raise ConnectionError

    def then_the_key(config, **options):
        assert (options["identity"], options["oidc_issuer"]) == ("the-workflow", GITHUB_ISSUER)
        use_verifier(config, **options)  # The real one, which must find Sigstore's keys.
        return config.use_elliptic_key_verifier(public_key=github_job.required.key)

    for variable in ("XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(variable, str(Path("home").absolute()))
    monkeypatch.setattr(tuf, "Updater", unreachable)
    monkeypatch.setattr(verifying.Config, "use_sigstore_verifier", then_the_key)
    folder_site.publish(signer=Signer()), folder_site.pull()
    folder_site.pull(signer=RequiredSigner(identity="the-workflow"), offline=offline)
    assert len(refreshes) == (not offline)


def test_the_unsigned_history_cannot_vouch_for_other_weights(folder_site):
    folder_site.publish(signer=write_key("acme")[0])
    ledger = json.loads((folder_site.pull() / "release.json").read_bytes())
    ledger["documents"]["unet/weights.pb"] = entry_of(b"evil").model_dump()
    Path("out/release.json").write_text(json.dumps(ledger))
    Path("out/unet/weights.pb").write_bytes(b"evil")
    assert "other files" in folder_site.run("verify", "out", "--signed-by-key", "acme.pub", status=1).output
