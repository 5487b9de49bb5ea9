"""`publisher completion`."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and options in a shell.

    \b
    Examples, for the shell's start-up file:
      eval "$(publisher completion bash)"
      eval "$(publisher completion zsh)"
      publisher completion fish | source
    """
    completion = get_completion_class(shell)
    assert completion is not None
    for program in ("publisher", "publish"):
        click.echo(
            completion(context.find_root().command, {}, program, f"_{program.upper()}_COMPLETE").source()
        )
