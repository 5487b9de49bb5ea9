"""publisher pull"""

import dataclasses
from pathlib import Path
from typing import Any

import click

from publisher.cli import registry_options as shared
from publisher.cli.options import json_option
from publisher.cli.render import echo, print_json
from publisher.units import format_size


@click.command()
@click.argument("ref")
@shared.from_option
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="DIR", help="Default: a folder in the cache."
)
@click.option("--auto", is_flag=True, help="Pick the best variant for this machine.")
@click.option("--target", metavar="NAME", help="Pick the best variant for another machine, such as directml.")
@click.option(
    "--component", "components", multiple=True, metavar="NAME", help="Only this component. May be repeated."
)
@click.option("--runnable", is_flag=True, help="Refuse a variant that cannot run on this machine.")
@click.option("--offline", is_flag=True, help="Verify and use an earlier pull's copy, and ask no registry.")
@shared.required_signer_options
@shared.dry_run_option
@json_option
def command(dry_run: bool, as_json: bool, **arguments: Any) -> None:
    """Download a variant, verify every byte and print its folder.

    REF is [NAMESPACE/]MODEL[:TAG[.rN]][@sha256:DIGEST]. Only the files that this machine lacks are
    fetched, and an interrupted pull resumes.

    \b
    Examples:
      publisher pull acme/sd15-onnx:fp16-cuda -o sd15
      publisher pull acme/sd15-onnx --auto
      publisher pull sd15-onnx:fp32-cpu.r3 --from registry --component unet
    """
    from publisher.puller.pulling import PullSettings, pull_with

    pulled = pull_with(PullSettings(**arguments), dry_run)
    if as_json:
        print_json(dataclasses.asdict(pulled))
    elif dry_run:
        echo(f"Would fetch {format_size(pulled.fetched)} of {pulled.reference} into {pulled.path}")
    else:
        echo(f"Verified r{pulled.release}: {pulled.reference}", err=True)
        echo(pulled.path)
