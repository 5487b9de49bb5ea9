"""publisher plan"""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from publisher.cli import registry_options as shared
from publisher.cli.options import check_option, json_option, variant_option
from publisher.cli.render import echo, print_json, print_table
from publisher.errors import PublisherError
from publisher.units import format_size

if TYPE_CHECKING:
    from publisher.planner.decisions import Decision
    from publisher.planner.totals import Totals
    from publisher.planner.workflow import Grouping


@click.command()
@shared.recipes_argument
@variant_option
@shared.to_option
@check_option
@shared.rebuild_option
@shared.signing_options
@json_option
@click.option(
    "--matrix",
    type=click.Choice(["variant", "model"]),
    help="Print the work as matrices for $GITHUB_OUTPUT, with a job for each variant or each model.",
)
@click.option("--markdown", is_flag=True, help="Print a table in Markdown, for a job summary.")
def command(
    recipes: tuple[Path, ...],
    variants: tuple[str, ...],
    to: str | None,
    as_json: bool,
    matrix: "Grouping | None",
    markdown: bool,
    **settings: Any,
) -> None:
    """Say which variants a publish would build, why, and at what cost.

    Estimates the bytes to download, upload and store, and the memory and disk of each build. Names the
    variants that a recipe no longer has. Downloads no weights and changes nothing. With no recipe, plans
    those that registry.yaml lists.

    \b
    Examples:
      publisher plan
      publisher plan recipes/sd15.yaml --to hf://acme --json
      publisher plan --matrix variant
    """
    from publisher.planner import workflow
    from publisher.planner.decisions import plan
    from publisher.planner.selection import load_selection
    from publisher.planner.totals import totals_of

    if sum(map(bool, (as_json, matrix, markdown))) > 1:
        raise click.UsageError("Give one of --json, --matrix and --markdown.")
    job = load_selection(recipes, to, variants)
    decisions = plan(job, **settings)
    totals = totals_of(decisions, settings["check"])
    if as_json:
        print_json(_entries(decisions, totals))
    elif markdown:
        echo(workflow.summary(decisions, totals, job.registry.location))
    else:
        headers = ("VARIANT", "ACTION", "UPLOAD", "MEMORY", "DISK", "WHY")
        print_table(headers, _rows(decisions, totals), err=bool(matrix))
    for sentence in () if markdown else totals.sentences():
        echo(sentence, err=bool(matrix or as_json))
    if matrix:
        echo(workflow.outputs(decisions, matrix))
    elif failed := sum(decision.action == "fail" for decision in decisions):
        raise PublisherError(f"{failed} of {len(decisions)} variants cannot be published.")


def _entries(decisions: "list[Decision]", totals: "Totals") -> list[dict[str, object]]:
    entries = []
    for decision in [*decisions, *totals.dropped]:
        name = decision.model.recipe.name
        cost = totals.costs.get((name, decision.tag))
        entries.append(
            decision.as_json() | {"cost": cost and asdict(cost), "model_stored": totals.stored[name]}
        )
    return entries


def _rows(decisions: "list[Decision]", totals: "Totals") -> Iterator[list[str]]:
    for one in [*decisions, *totals.dropped]:
        cost = totals.costs.get((one.model.recipe.name, one.tag))
        sizes = map(format_size, (cost.upload, cost.memory, cost.disk)) if cost else [""] * 3
        yield [f"{one.model.repository}:{one.tag}", one.action, *sizes, one.reason]
