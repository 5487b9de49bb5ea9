"""Options that the commands about registries share. Each is a decorator; the comment names what it fills."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]

_KEY = click.Path(exists=True, dir_okay=False, path_type=Path)

# recipes: tuple[Path, ...]
recipes_argument = click.argument("recipes", nargs=-1, type=click.Path(path_type=Path), metavar="[RECIPE]...")

# to: str | None
to_option = click.option(
    "--to",
    metavar="DEST",
    help="A folder or hf://NAMESPACE. Default: that of registry.yaml, or else the folder `registry`.",
)

# source: str | None
from_option = click.option(
    "--from",
    "source",
    metavar="DEST",
    help="A folder or hf://NAMESPACE. Default: the Hub if the name has a namespace; otherwise that of "
    "registry.yaml, or the folder `registry`.",
)

# dry_run: bool
dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")

# yes: bool
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask.")

# rebuild: bool
rebuild_option = click.option(
    "--rebuild", is_flag=True, help="Build what is up to date too, and report files that come out otherwise."
)

# public: bool
public_option = click.option(
    "--public",
    is_flag=True,
    help="Make new Hub repositories public. Existing ones stay as they are. A non-commercial or gated "
    "model goes into a public repository only if it is also named.",
)

# replace_card: bool
replace_card_option = click.option(
    "--replace-card", is_flag=True, help="Replace a card on the main branch that publisher did not write."
)


def signing_options(command: Command) -> Command:
    """signer: Signer | None, and unsigned: bool"""

    @click.option(
        "--sign-key",
        type=_KEY,
        envvar="PUBLISHER_SIGN_KEY",
        help="Sign with this elliptic-curve private key. Also PUBLISHER_SIGN_KEY.",
    )
    @click.option(
        "--sigstore",
        is_flag=True,
        envvar="PUBLISHER_SIGSTORE",
        help="Sign through Sigstore, whose log is public. Also PUBLISHER_SIGSTORE=true.",
    )
    @click.option("--unsigned", is_flag=True, help="Let an unsigned build follow a signed release.")
    @functools.wraps(command)
    def wrapper(sign_key: Path | None, sigstore: bool, unsigned: bool, **arguments: Any) -> None:
        from publisher.artifact.signing import Signer

        if sum(map(bool, (sign_key, sigstore, unsigned))) > 1:
            raise click.UsageError("Give one of --sign-key, --sigstore and --unsigned.")
        command(signer=Signer(sign_key) if sign_key or sigstore else None, unsigned=unsigned, **arguments)

    return wrapper


def required_signer_options(command: Command) -> Command:
    """signer: RequiredSigner | None"""

    @click.option("--signed-by-key", type=_KEY, help="Require a signature by this public key.")
    @click.option("--signed-by", metavar="IDENTITY", help="Require a Sigstore signature by this identity.")
    @click.option("--issuer", metavar="URL", help="The issuer of that identity. Default: GitHub Actions.")
    @functools.wraps(command)
    def wrapper(
        signed_by_key: Path | None, signed_by: str | None, issuer: str | None, **arguments: Any
    ) -> None:
        from publisher.artifact.signing import RequiredSigner
        from publisher.artifact.sigstore import GITHUB_ISSUER

        # An empty identity, as from an unset variable, is an error and not "no signer".
        required = any(option is not None for option in (signed_by_key, signed_by, issuer))
        signer = RequiredSigner(signed_by_key, signed_by, issuer or GITHUB_ISSUER) if required else None
        command(signer=signer, **arguments)

    return wrapper
