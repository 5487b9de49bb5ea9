"""publisher clean"""

from typing import TYPE_CHECKING

import click

from publisher.cli import registry_options as shared
from publisher.cli.options import json_option
from publisher.cli.render import confirmed, echo, print_json, print_table
from publisher.errors import PublisherError
from publisher.units import format_size

if TYPE_CHECKING:
    from publisher.cleaner import Removal


@click.group()
def command() -> None:
    """Free space in the cache, or remove old releases.

    Shows what would go, and asks first.

    \b
    Examples:
      publisher clean cache
      publisher clean releases --from registry --keep 2
    """


@command.command()
@click.option(
    "--unused",
    type=click.FloatRange(min=0),
    default=0,
    metavar="DAYS",
    help="Only what has lain unused this long.",
)
@click.option("--pulled", is_flag=True, help="Also the artifacts that were pulled into the cache.")
@shared.yes_option
@shared.dry_run_option
@json_option
def cache(unused: float, pulled: bool, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete cached downloads, templates and components.

    Other files in the cache's folder stay, and so does what a running command uses.

    \b
    Examples:
      publisher clean cache --unused 30
      publisher clean cache --pulled --yes
    """
    from publisher.cleaner import cache_removals

    removals = cache_removals(unused, pulled)
    _remove(removals, [f"entries: {len(removal.items)}" for removal in removals], yes, dry_run, as_json)


@command.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@shared.from_option
@click.option(
    "--keep",
    type=click.IntRange(min=1),
    default=3,
    show_default=True,
    help="Newest releases to keep of each variant.",
)
@shared.yes_option
@shared.dry_run_option
@json_option
def releases(
    models: tuple[str, ...], source: str | None, keep: int, yes: bool, dry_run: bool, as_json: bool
) -> None:
    """Remove old releases. One that a tag or an alias gives always stays.

    A retired variant loses all of its releases. On the Hub this removes the releases' tags; their files
    count against the quota until they are deleted in the repository's settings, under Storage.

    \b
    Examples:
      publisher clean releases --from registry --dry-run
      publisher clean releases acme/sd15-onnx --keep 5
    """
    from publisher.cleaner import release_removal
    from publisher.registry.listing import repositories_in

    removals = [found for one in repositories_in(models, source) if (found := release_removal(one, keep))]
    _remove(
        removals, [", ".join(removal.items) or "unused files" for removal in removals], yes, dry_run, as_json
    )


def _remove(removals: "list[Removal]", labels: list[str], yes: bool, dry_run: bool, as_json: bool) -> None:
    if removals:
        rows = [
            (one.subject, format_size(one.size), label) for one, label in zip(removals, labels, strict=True)
        ]
        print_table(("FROM", "FREES", "WHAT GOES"), rows, err=as_json)
    if removals and not dry_run:
        if not (yes or confirmed("Remove these?")):
            raise PublisherError("Nothing was removed. Answer yes, or give --yes.")
        for removal in removals:
            removal.carry_out()
    if as_json:
        found = [{"from": one.subject, "items": one.items, "size": one.size} for one in removals]
        print_json({"removed": bool(removals) and not dry_run, "removals": found})
    elif not removals:
        echo("There is nothing to remove.")
    elif not dry_run:
        echo(f"Removed; {format_size(sum(removal.size for removal in removals))} freed.")
