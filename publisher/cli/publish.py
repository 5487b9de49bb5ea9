"""publisher publish"""

import dataclasses
from typing import TYPE_CHECKING, Any

import click

from publisher.cli import registry_options as shared
from publisher.cli.options import check_option, json_option, variant_option
from publisher.cli.render import echo, print_json, print_table

if TYPE_CHECKING:
    from publisher.releaser import Outcome


@click.command()
@shared.recipes_argument
@variant_option
@shared.to_option
@check_option
@shared.rebuild_option
@shared.public_option
@shared.signing_options
@click.option("--overview/--no-overview", default=True, help="Update the main branch and the aliases too.")
@shared.replace_card_option
@click.option("--free-disk", is_flag=True, help="Delete each variant's files from the cache once it is done.")
@shared.dry_run_option
@json_option
def command(as_json: bool, **arguments: Any) -> None:
    """Build, check and publish the variants that have changed.

    With no recipe, those that registry.yaml lists. Nothing is uploaded unless the destination is
    hf://NAMESPACE. A variant that fails does not stop the others, and makes the exit status 1.

    \b
    Examples:
      publish recipes/sdxl-vae.yaml
      publish recipes/sd15.yaml --variant fp16-cuda --to hf://acme
      publish --dry-run
    """
    from publisher.releaser import PublishError, publish

    try:
        _show(publish(**arguments), as_json)
    except PublishError as error:
        _show(error.outcomes, as_json)
        raise


def _show(outcomes: "list[Outcome]", as_json: bool) -> None:
    if as_json:
        print_json([dataclasses.asdict(outcome) for outcome in outcomes])
        return
    rows = [
        (
            one.reference.partition("@")[0] if one.reference else f"{one.model}:{one.variant}",
            one.status,
            f"r{one.release}" if one.release else "",
            "" if one.status == "failed" else one.detail,
        )
        for one in outcomes
    ]
    print_table(("VARIANT", "STATUS", "RELEASE", "WHY"), rows)
    for one in (one for one in outcomes if one.files):
        echo(f"\n{one.model}:{one.variant} would send those of these files that the registry lacks:")
        echo("\n".join(f"  {file}" for file in one.files))
