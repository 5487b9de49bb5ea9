"""publisher retire"""

import click

from publisher import events
from publisher.cli import registry_options as shared
from publisher.cli.options import json_option
from publisher.cli.render import confirmed, echo, print_json
from publisher.errors import PublisherError


@click.command()
@click.argument("ref", metavar="MODEL:VARIANT")
@shared.from_option
@click.option(
    "--replaced-by",
    metavar="VARIANT",
    help="The variant that pulls are told of, and that its aliases move to.",
)
@shared.yes_option
@shared.dry_run_option
@json_option
def command(
    ref: str, source: str | None, replaced_by: str | None, yes: bool, dry_run: bool, as_json: bool
) -> None:
    """Stop offering a variant.

    It leaves `list`, `pull --auto` and the overview, and a pull by its tag says what replaces it. Its
    releases can still be pulled by number or digest, until `clean releases` removes them. A rollback to one
    of them offers the variant again.

    \b
    Examples:
      publisher retire acme/sd15-onnx:fp16-directml-opset14 --replaced-by fp16-directml
      publisher retire sd15-onnx:int8-cpu --from registry --yes
    """
    from publisher.registry.listing import aliases_of
    from publisher.registry.removal import require_replacement, retire
    from publisher.registry.repository import locate

    repository, reference = locate(ref, source)
    if reference.tag is None or reference.number is not None or reference.digest:
        raise click.UsageError("Name a variant, and no release: MODEL:VARIANT.")
    head = repository.variant(reference.tag, pinned=True)
    name = f"{repository}:{head.tag}"
    if head.tag.lower() != reference.tag.lower():
        raise PublisherError(f"{reference.tag} is an alias. Remove it from registry.yaml, or retire {name}.")
    replacement = require_replacement(head, replaced_by)
    if not replacement and (aliases := aliases_of(head)):
        events.notice(
            f"Pulls by {' and '.join(aliases)} will fail too, unless --replaced-by moves those aliases."
        )
    if not dry_run:
        if not (yes or confirmed(f"Stop offering {name}?")):
            raise PublisherError("Nothing was retired. Answer yes, or give --yes.")
        retire(repository, head.tag, replacement)
    if as_json:
        print_json(
            {
                "model": repository.model,
                "variant": head.tag,
                "replacement": replacement,
                "retired": not dry_run,
            }
        )
    elif dry_run:
        echo(f"{name} would be retired.")
    else:
        echo(repository.retirement_of(repository.variant(head.tag, pinned=True)))
