from pathlib import Path

import click

from publisher.cli.options import check_option, json_option, variant_option
from publisher.cli.render import print_json, print_table
from publisher.recipe.spec import CheckLevel
from publisher.units import format_size


@click.command("build")
@click.argument("recipe", type=click.Path(dir_okay=False, path_type=Path))
@variant_option
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Each variant is written to DIR/TAG.",
)
@check_option
@click.option("--rebuild", is_flag=True, help="Build and check again what is already built.")
@json_option
def command(
    recipe: Path, variants: tuple[str, ...], output: Path, check: CheckLevel, rebuild: bool, as_json: bool
) -> None:
    """Build and check a recipe's variants, without publishing them.

    \b
    Examples:
      publisher build recipes/sdxl-vae.yaml -o out
      publisher build recipes/sd15.yaml --variant fp16-cuda -o out --check full
    """
    from publisher.artifact.reading import read_manifest
    from publisher.builder.building import build

    built = []
    for tag, folder in build(recipe, output, variants=variants, check=check, rebuild=rebuild).items():
        manifest = read_manifest(folder)
        errors = [record.check.relative_error for record in manifest.components.values() if record.check]
        size = sum(entry.size for entry in manifest.files.values())
        built.append((tag, folder, size, manifest.digest, max(errors, default=None)))
    if as_json:
        print_json(
            [
                dict(zip(("tag", "path", "size", "digest", "relative_error"), row, strict=True))
                for row in built
            ]
        )
    else:
        rows = [
            (tag, format_size(size), "not checked" if error is None else f"{error:.1e}", folder)
            for tag, folder, size, _, error in built
        ]
        print_table(("VARIANT", "SIZE", "ERROR", "FOLDER"), rows)
