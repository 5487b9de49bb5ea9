"""`publisher init`."""

from pathlib import Path

import click

from publisher.cli.render import echo, print_table
from publisher.errors import RecipeError


@click.command()
@click.argument("what", metavar="[NAME|FILE|FOLDER|REPO|URL]", required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(allow_dash=True, path_type=Path),
    help="The file to write or its folder, or - to print it. Default: named after the model.",
)
@click.option("--family", help="A single file's family, where its tensors cannot tell.")
@click.option("--config", metavar="FOLDER", help="A diffusers folder with a single file's configs.")
@click.option("--sha256", metavar="HASH", help="The file's SHA-256, which a URL needs.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@click.option("--list", "listing", is_flag=True, help="List the shipped recipes.")
@click.option(
    "--nightly",
    is_flag=True,
    help="Write a GitHub workflow that publishes each night, and a registry.yaml, into the current folder.",
)
def command(
    what: str | None, output: Path | None, force: bool, listing: bool, nightly: bool, **options: str | None
) -> None:
    """Write a recipe: a starter, a shipped one, or one that fits a checkpoint.

    \b
    Examples:
      publisher init
      publisher init sdxl-vae
      publisher init dreamshaper_8.safetensors
      publisher init stabilityai/sd-vae-ft-mse -o vae.yaml
      publisher init --nightly
    """
    from publisher.recipe import shipped
    from publisher.starter import draft_recipe

    if listing:
        titles = ((name, shipped.text(name).partition("\n")[0].lstrip("# ")) for name in shipped.names())
        print_table(["NAME", "MODEL"], titles)
        return
    output = output or Path()
    if nightly:
        from publisher.nightly.files import write_nightly

        if what or any(options.values()) or str(output) == "-":
            raise click.UsageError("--nightly takes no model, and writes files. Write the recipes first.")
        written = " and ".join(map(str, write_nightly(output, force=force)))
        echo(f"Wrote {written}. On GitHub, add the secret HF_TOKEN and the variable PUBLISH_TO (hf://NAME).")
        return
    folder = output if output.is_dir() else output.parent
    draft = draft_recipe(what, folder, {name: value for name, value in options.items() if value})
    if str(output) == "-":
        click.echo(draft.text, nl=False)
        return
    file = output / draft.file_name if output.is_dir() else output
    if file.exists() and file.suffix.lower() not in (".yaml", ".yml"):
        raise RecipeError(f"{file} exists, and is no recipe. Choose another name with -o.")
    if file.exists() and not force:
        raise RecipeError(f"{file} exists. Choose another name with -o, or replace it with --force.")
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(draft.text, encoding="utf-8")
    echo(f"Wrote {file}. Look it over, then give it to `publish`.")
