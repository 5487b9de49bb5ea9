"""publisher list"""

import click

from publisher.cli.options import json_option
from publisher.cli.registry_options import from_option
from publisher.cli.render import echo, print_json, print_table
from publisher.units import format_size


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@from_option
@click.option("--history", is_flag=True, help="A line for every release, not only for the current ones.")
@json_option
def command(models: tuple[str, ...], source: str | None, history: bool, as_json: bool) -> None:
    """List the variants in a registry.

    \b
    Examples:
      publisher list
      publisher list --from hf://acme
      publisher list acme/sd15-onnx --history
    """
    from publisher.artifact.summary import describe_precision, weights_of
    from publisher.registry.listing import describe, list_variants, repositories_in, state_of

    listed = list_variants(repositories_in(models, source))
    if as_json:
        print_json([describe(head, aliases) for head, aliases in listed])
        return
    if not listed:
        echo("Nothing is published there. --from names another registry.", err=True)
        return
    rows = [
        (
            f"{head.repository}:{head.tag}",
            f"r{release.number} {state_of(head, release) if history else ''}".strip(),
            describe_precision(head.manifest.variant.precision, weights_of(head.manifest.variant)),
            head.manifest.variant.target,
            format_size(release.size),
            release.when,
            release.short_digest,
            ", ".join(aliases) if release.number == head.ledger.current else "",
        )
        for head, aliases in listed
        for release in (reversed(head.ledger.releases) if history else [head.ledger.release])
    ]
    print_table(
        ("VARIANT", "RELEASE", "PRECISION", "TARGET", "SIZE", "RELEASED (UTC)", "DIGEST", "ALIASES"), rows
    )
