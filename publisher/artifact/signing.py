"""Signatures in the format of the model-signing library, made and checked from hashes that are known."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from publisher.artifact.checksums import sha256sums
from publisher.artifact.documents import CARD, CHECKSUMS, LEDGER, MANIFEST, SIGNATURE, parse_manifest
from publisher.artifact.sigstore import GITHUB_ISSUER, identity_in, identity_token, write_trust_config
from publisher.errors import MissingExtraError, PublisherError, VerificationError, require_extra

# The card and the history change without a new build, and a copy's card names its own repository.
_UNSIGNED = (CARD, LEDGER, SIGNATURE, ".gitattributes")


@dataclass(frozen=True)
class Signer:
    """Signs with an elliptic-curve key in PEM form, or through Sigstore where `key` is None."""

    key: Path | None = None

    @cached_property
    def identity(self) -> str:
        """Names the key or the CI job, and so proves before a build that it can sign."""
        require_extra("sign", "model_signing", "OpenSSL")
        if self.key is None:
            return "sigstore {} from {}".format(*identity_in(identity_token()))
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        try:
            public = serialization.load_pem_private_key(Path(self.key).read_bytes(), _password()).public_key()
            if not isinstance(public, ec.EllipticCurvePublicKey) or not isinstance(
                public.curve, ec.SECP256R1 | ec.SECP384R1 | ec.SECP521R1
            ):
                raise ValueError("it is of another kind")
        except (TypeError, ValueError, UnsupportedAlgorithm) as error:
            raise PublisherError(
                f"{self.key} is not a usable private key: {str(error).rstrip('.')}. Give a P-256, P-384 or "
                "P-521 key in PEM form, with its password, if it has one, in PUBLISHER_KEY_PASSWORD."
            ) from None
        pem = public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        return f"key {hashlib.sha256(pem).hexdigest()}"

    def recognizer(self) -> Callable[[str | None], bool]:
        """Tells whether a release's recorded signer is this one.

        A job that only plans has no Sigstore identity, and takes any for its own.
        """
        try:
            identity = self.identity
        except PublisherError as error:
            if self.key or isinstance(error, MissingExtraError):
                raise
            return lambda recorded: (recorded or "").startswith("sigstore ")
        return lambda recorded: recorded == identity

    def sign(self, manifest: bytes) -> bytes:
        from model_signing import signing

        config = signing.Config().set_hashing_config(_known_hashes(manifest))
        with tempfile.TemporaryDirectory() as folder:
            try:
                if self.key is None:
                    config.use_sigstore_signer(identity_token=identity_token())
                else:
                    config.use_elliptic_key_signer(private_key=self.key, password=_password())
                config.sign(folder, Path(folder, SIGNATURE))
            except Exception as error:  # Sigstore's errors have no base class of their own.
                raise PublisherError(f"Signing failed: {error}") from error
            return Path(folder, SIGNATURE).read_bytes()


@dataclass(frozen=True)
class RequiredSigner:
    """A public key in PEM form, or a Sigstore identity with its issuer."""

    key: Path | None = None
    identity: str | None = None
    issuer: str = GITHUB_ISSUER

    def __post_init__(self) -> None:
        if (self.key is None) == (not self.identity):
            raise PublisherError("Require either a public key or a Sigstore identity.")

    def __str__(self) -> str:
        return self.identity or f"the key {self.key}"

    def check(self, documents: Mapping[str, bytes], subject: object, *, offline: bool = False) -> None:
        """Holds the manifest against the signature. The caller holds the files against the manifest."""
        require_extra("sign", "model_signing", "OpenSSL")
        if SIGNATURE not in documents:
            raise VerificationError(f"{subject} is not signed, and a signature by {self} is required.")
        from model_signing import verifying

        config = verifying.Config().set_hashing_config(_known_hashes(documents[MANIFEST]))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, SIGNATURE).write_bytes(documents[SIGNATURE])
            try:
                if self.key is None:
                    keys = write_trust_config(Path(folder, "trust.json"), offline=offline or _is_offline())
                    config.use_sigstore_verifier(
                        identity=self.identity, oidc_issuer=self.issuer, trust_config=keys
                    )
                else:
                    config.use_elliptic_key_verifier(public_key=self.key)
                config.verify(folder, Path(folder, SIGNATURE))
            except Exception as error:  # A hostile signature can fail in any of the parsers below.
                cause = str(error).strip() or type(error).__name__
                raise VerificationError(f"{subject} has no valid signature by {self}: {cause}") from error


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.is_offline_mode()


def _password() -> bytes | None:
    return os.environ.get("PUBLISHER_KEY_PASSWORD", "").encode() or None


def _known_hashes(manifest_bytes: bytes) -> Any:
    """A hashing configuration that reads no files, so that a signature is checked before the download."""
    from model_signing import hashing
    from model_signing import manifest as signed
    from model_signing._hashing.hashing import Digest

    manifest = parse_manifest(manifest_bytes)
    hashes = {path: bytes.fromhex(one.sha256) for path, one in (manifest.files | manifest.card_files).items()}
    hashes[MANIFEST] = hashlib.sha256(manifest_bytes).digest()
    hashes[CHECKSUMS] = hashlib.sha256(sha256sums(manifest.files)).digest()
    items = [
        signed.FileManifestItem(path=PurePosixPath(path), digest=Digest("sha256", value))
        for path, value in hashes.items()
    ]
    method = {"method": "files", "hash_type": "sha256", "allow_symlinks": False, "ignore_paths": _UNSIGNED}
    listing = signed.Manifest(manifest.name, items, signed.SerializationType.from_args(method))
    config = hashing.Config()
    config.hash = lambda *_, **__: listing
    return config
