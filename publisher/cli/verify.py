"""publisher verify"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import click

from publisher.cli import registry_options as shared
from publisher.cli.options import json_option
from publisher.cli.render import echo, print_json
from publisher.errors import VerificationError

if TYPE_CHECKING:
    from publisher.artifact.signing import RequiredSigner


@click.command()
@click.argument("subject", metavar="DIR_OR_REF")
@shared.from_option
@shared.required_signer_options
@json_option
def command(subject: str, source: str | None, signer: "RequiredSigner | None", as_json: bool) -> None:
    """Report every missing, extra and changed file.

    Hashes every byte of a folder, or of a release where it lies in its registry.

    \b
    Examples:
      publisher verify sd15
      publisher verify acme/sd15-onnx:fp16-cuda --signed-by-key acme.pub
    """
    from publisher.artifact.documents import SIGNATURE
    from publisher.artifact.verification import Difference, refuse, verify_folder
    from publisher.registry.folder_or_release import open_folder_or_release, signed_documents
    from publisher.registry.transfer import verify_release

    opened = open_folder_or_release(subject, source)
    report = verify_folder(opened) if isinstance(opened, Path) else verify_release(opened)
    differences, manifest = list(report.differences), report.manifest
    if signer:
        try:
            signer.check(signed_documents(opened), "it")
        except VerificationError as error:
            differences.append(Difference(SIGNATURE, "unsafe", str(error)))
    if as_json:
        print_json(
            {
                "ok": not differences,
                "model": manifest.name,
                "variant": manifest.tag,
                "digest": manifest.digest,
                "components": report.components,
                "differences": [dataclasses.asdict(difference) for difference in differences],
            }
        )
    refuse(opened, differences)
    if not as_json:
        part = (
            f", {', '.join(report.components)} only"
            if len(report.components) < len(manifest.components)
            else ""
        )
        signed = f", signed by {signer}" if signer else ""
        echo(f"OK: {manifest.name}:{manifest.tag}@{manifest.digest}{part}{signed}")
