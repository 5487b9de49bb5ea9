"""publisher overview"""

from pathlib import Path

import click

from publisher.cli import registry_options as shared
from publisher.cli.options import json_option
from publisher.cli.render import print_json, print_table


@click.command()
@shared.recipes_argument
@shared.to_option
@shared.replace_card_option
@shared.dry_run_option
@json_option
def command(
    recipes: tuple[Path, ...], to: str | None, replace_card: bool, dry_run: bool, as_json: bool
) -> None:
    """Update each model's main branch: its front page, its aliases and the variant that it serves.

    `publish` does this too, unless it is given --no-overview so that parallel jobs make one such commit.

    \b
    Examples:
      publisher overview
      publisher overview recipes/sd15.yaml --to hf://acme --replace-card
    """
    from publisher.planner.selection import load_selection

    changed = {
        str(model.repository): model.update_overview(replace_card=replace_card, dry_run=dry_run)
        for model in load_selection(recipes, to).models
    }
    if as_json:
        print_json([{"repository": name, "changed": value} for name, value in changed.items()])
    else:
        word = "would be updated" if dry_run else "updated"
        print_table(
            ("MODEL", "OVERVIEW"), [(name, word if changed[name] else "unchanged") for name in changed]
        )
