"""What signing through Sigstore needs beside the signature: the CI job's identity, and the keys to trust."""

import logging
from pathlib import Path

from publisher import events
from publisher.errors import PublisherError

GITHUB_ISSUER = "https://token.actions.githubusercontent.com"


def identity_token() -> str:
    """A new one each time, since it lasts minutes. Left to itself, model-signing would open a browser."""
    from sigstore import oidc

    try:
        token, cause = oidc.detect_credential(), "this is no CI job that has one"
    except oidc.IdentityError as error:
        token, cause = None, " ".join(str(error.__cause__ or error).split())
    if not token:
        raise PublisherError(
            f"--sigstore needs an identity to sign with: {cause}. On GitHub, give the job "
            "`id-token: write`. Elsewhere, sign with --sign-key."
        )
    return str(token)


def identity_in(token: str) -> tuple[str, str]:
    """The identity that the certificate will name, which is what --signed-by takes, and its issuer."""
    import jwt
    from sigstore import oidc

    try:
        parsed = oidc.IdentityToken(token)
    except oidc.IdentityError as error:
        raise PublisherError(f"--sigstore cannot use this job's identity: {error}.") from None
    claims = jwt.decode(token, options={"verify_signature": False})
    # A CI service's certificate names the workflow's file, and not the token's subject.
    if workflow := claims.get("job_workflow_ref"):
        return f"https://github.com/{workflow}", parsed.issuer
    if workflow := claims.get("ci_config_ref_uri"):
        return f"https://{workflow}", parsed.issuer
    return parsed.identity, parsed.federated_issuer


def write_trust_config(file: Path, *, offline: bool) -> Path:
    """Sigstore's keys as they are now, or else as they were last fetched or were shipped with its library."""
    from sigstore.errors import TUFError
    from sigstore.models import ClientTrustConfig

    config = None
    if not offline:
        try:
            config = ClientTrustConfig.production()
        except TUFError:
            events.notice("Sigstore's keys cannot be refreshed, so this machine's copy of them is used.")
    # It warns of offline mode on stderr.
    logging.getLogger("sigstore._internal.tuf").setLevel(logging.ERROR)
    config = config or ClientTrustConfig.production(offline=True)
    file.write_text(config._inner.to_json(), encoding="utf-8")
    return file
