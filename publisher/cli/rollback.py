"""publisher rollback"""

import re

import click

from publisher.cli import registry_options as shared
from publisher.cli.options import json_option
from publisher.cli.render import echo, print_json


@click.command()
@click.argument("ref")
@shared.from_option
@shared.dry_run_option
@json_option
def command(ref: str, source: str | None, dry_run: bool, as_json: bool) -> None:
    """Move variants back to earlier releases, with no upload.

    REF names a release, or a variant for the release before its current one. With a pattern for the
    variant, or the model alone, each variant steps back. `publish` leaves a variant there until the recipe
    gives other files; a rollback to the newest release undoes this.

    \b
    Examples:
      publisher rollback acme/sd15-onnx:fp16-cuda
      publisher rollback sd15-onnx:fp32-cpu.r2 --from registry
      publisher rollback 'acme/sd15-onnx:fp16-*'
      publisher rollback acme/sd15-onnx --dry-run
    """
    from publisher.registry.branch import require_free_name
    from publisher.registry.overview import update_overview
    from publisher.registry.repository import locate
    from publisher.registry.rollback import releases_before, roll_back, step_back

    patterned = re.fullmatch(r"(.+):([^:/]*[*?[][^:/]*)", ref.strip())
    repository, reference = locate(patterned[1] if patterned else ref, source)
    is_many = str(reference) == reference.model
    if is_many:
        targets = releases_before(repository, patterned[2] if patterned else "*")
    elif patterned:
        raise click.UsageError("A pattern follows the model's name, as in 'acme/sd15-onnx:fp16-*'.")
    else:
        target = repository.resolve(reference)
        targets = [target if reference.number is not None or reference.digest else step_back(target)]
    moves = []
    for target in targets:
        before, release = repository.variant(target.tag, pinned=True).ledger, target.ledger.release
        require_free_name(repository, target.tag, None)
        if not dry_run:
            roll_back(target)
        name, was, now = f"{repository}:{target.tag}", before.current, release.number
        moves.append(
            {
                "model": repository.model,
                "variant": target.tag,
                "was": was,
                "release": now,
                "digest": release.digest,
            }
        )
        if as_json:
            continue
        if before.retired:
            echo(f"{name} {'would be' if dry_run else 'is'} offered again, at r{now}.")
        elif was == now:
            echo(f"{name} is at r{now} already.")
        else:
            echo(f"{name} {'would move' if dry_run else 'moved'} from r{was} to r{now}.")
    if not dry_run:
        update_overview(repository)
    if as_json:
        print_json(moves if is_many else moves[0])
