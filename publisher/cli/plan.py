"""publisher plan"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from publisher.cli import registry_options as shared
from publisher.cli.options import check_option, json_option, variant_option
from publisher.cli.render import echo, print_json, print_table
from publisher.errors import PublisherError

if TYPE_CHECKING:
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
    """Say which variants a publish would build, and why.

    Downloads no weights and changes nothing. With no recipe, plans those that registry.yaml lists.

    \b
    Examples:
      publisher plan
      publisher plan recipes/sd15.yaml --to hf://acme --json
      publisher plan --matrix variant
    """
    from publisher.planner import load_job, plan, workflow

    if sum(map(bool, (as_json, matrix, markdown))) > 1:
        raise click.UsageError("Give one of --json, --matrix and --markdown.")
    job = load_job(recipes, to, variants)
    decisions = plan(job, **settings)
    if as_json:
        print_json([decision.as_json() for decision in decisions])
    elif markdown:
        echo(workflow.summary(decisions, job.registry.location))
    else:
        rows = [(f"{one.model.repository}:{one.tag}", one.action, one.reason) for one in decisions]
        print_table(("VARIANT", "ACTION", "WHY"), rows, err=bool(matrix))
    if matrix:
        echo(workflow.outputs(decisions, matrix))
    elif failed := sum(decision.action == "fail" for decision in decisions):
        raise PublisherError(f"{failed} of {len(decisions)} variants cannot be published.")
