"""publisher diff"""

import dataclasses

import click

from publisher.cli.options import json_option
from publisher.cli.registry_options import from_option
from publisher.cli.render import echo, print_json, print_table


@click.command()
@click.argument("old")
@click.argument("new", required=False)
@from_option
@json_option
def command(old: str, new: str | None, source: str | None, as_json: bool) -> None:
    """Compare two releases or folders: files, inputs and tools.

    With one reference, compares the release before it with it.

    \b
    Examples:
      publisher diff acme/sd15-onnx:fp16-cuda.r1 acme/sd15-onnx:fp16-cuda.r3
      publisher diff sd15-onnx:fp32-cpu --from registry
    """
    from publisher.registry.comparison import compare_manifests
    from publisher.registry.folder_or_release import FolderOrRelease, manifest_of, open_folder_or_release
    from publisher.registry.repository import find
    from publisher.registry.rollback import release_before

    before: FolderOrRelease
    after: FolderOrRelease
    if new is None:
        after = find(old, source)
        before = release_before(after)
    else:
        before, after = open_folder_or_release(old, source), open_folder_or_release(new, source)
    sections = compare_manifests(manifest_of(before), manifest_of(after))
    if as_json:
        changes = {name: list(map(dataclasses.asdict, section)) for name, section in sections.items()}
        print_json({"old": str(before), "new": str(after), **changes})
    elif any(sections.values()):
        rows = [
            (name, change.name, *(_cell(value, name) for value in (change.old, change.new)))
            for name, section in sections.items()
            for change in section
        ]
        print_table(("IN", "WHAT", str(before), str(after)), rows)
    else:
        echo(f"{before} and {after} have the same files, inputs and tools.")


def _cell(value: object, section: str) -> str:
    return "-" if value is None else str(value)[: 12 if section == "files" else None]
