"""`publisher schema`."""

import click

from publisher.cli.render import print_json


@click.command()
@click.argument("kind", type=click.Choice(["recipe", "registry"]), default="recipe")
def command(kind: str) -> None:
    """Print the JSON Schema of recipes or of registry.yaml.

    \b
    Example:
      publisher schema > recipe.schema.json
    Then start a recipe with this line, for completion and checks in the editor:
      # yaml-language-server: $schema=recipe.schema.json
    """
    from publisher.recipe.as_written import WrittenRecipe
    from publisher.recipe.catalog import WrittenCatalog

    print_json((WrittenRecipe if kind == "recipe" else WrittenCatalog).model_json_schema())
