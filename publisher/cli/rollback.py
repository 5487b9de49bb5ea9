"""publisher rollback"""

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
    """Move a variant back to an earlier release, with no upload.

    REF names the release, or only the variant for the release before its current one. `publish` leaves
    the variant there until the recipe gives other files; a rollback to the newest release undoes this.

    \b
    Examples:
      publisher rollback acme/sd15-onnx:fp16-cuda
      publisher rollback sd15-onnx:fp32-cpu.r2 --from registry
    """
    from publisher.registry.overview import update_overview
    from publisher.registry.releases import release_before, roll_back
    from publisher.registry.repository import locate

    repository, reference = locate(ref, source)
    target = repository.resolve(reference)
    if reference.number is None and reference.digest is None:
        target = release_before(target)
    was, now = repository.variant(target.tag).ledger.current, target.ledger.current
    if not dry_run:
        roll_back(target)
        update_overview(repository)
    if as_json:
        digest = target.ledger.release.digest
        print_json(
            {"model": repository.model, "variant": target.tag, "was": was, "release": now, "digest": digest}
        )
    elif was == now:
        echo(f"{repository}:{target.tag} is at r{now} already.")
    else:
        echo(f"{repository}:{target.tag} {'would move' if dry_run else 'moved'} from r{was} to r{now}.")
