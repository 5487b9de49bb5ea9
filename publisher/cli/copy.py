"""publisher copy"""

import dataclasses
from typing import Any

import click

from publisher.cli import registry_options as shared
from publisher.cli.options import json_option
from publisher.cli.render import print_json, print_table


@click.command()
@click.argument("ref")
@shared.from_option
@click.option("--to", required=True, metavar="DEST", help="A folder or hf://NAMESPACE.")
@click.option("--all", "everything", is_flag=True, help="Every variant of the model, and its aliases.")
@shared.public_option
@shared.required_signer_options
@shared.dry_run_option
@json_option
def command(as_json: bool, **arguments: Any) -> None:
    """Copy a release to another registry, keeping its digest and signature.

    \b
    Examples:
      publisher copy acme-nightly/sd15-onnx:fp16-cuda --to hf://acme
      publisher copy acme/sd15-onnx --all --to mirror
    """
    from publisher.registry.copying import copy

    copied = copy(**arguments)
    if as_json:
        print_json([dataclasses.asdict(one) for one in copied])
    else:
        rows = [(one.source, one.status, one.destination, one.digest) for one in copied]
        print_table(("FROM", "STATUS", "TO", "DIGEST"), rows)
