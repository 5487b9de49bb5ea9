"""Prints cli.md, from the commands' own help."""

import click

from publisher.cli.main import main

INTRODUCTION = """\
# Commands

<!-- `make docs` writes this page from the commands' help. -->

`publish` is the same command as `publisher publish`. Results go to stdout. Progress, notes and errors go to
stderr: bars on a terminal, and a line for each step in a log.

| Exit status | Meaning |
|---|---|
| 0 | success |
| 1 | a failure, including one variant among several |
| 2 | wrong usage |
| 130 | interrupted |

| Variable | Meaning |
|---|---|
| `PUBLISHER_CACHE` | The cache's folder. Default: the system's cache folder for the user. |
| `PUBLISHER_CACHE_SIZE` | Its [size limit](files.md#the-cache). Default: 30GB. |
| `PUBLISHER_DEBUG` | Set to 1 to see the traceback of a failure. |
| `PUBLISHER_TIMEOUT` | Seconds of silence after which a transfer counts as stalled. Default: 60. |
| `PUBLISHER_SIGN_KEY`, `PUBLISHER_KEY_PASSWORD`, `PUBLISHER_SIGSTORE` | [Signing](registry.md). |
| `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`, `HF_HUB_DISABLE_XET` | As huggingface_hub reads them. |
"""


def describe(group: click.Group, parent: click.Context) -> None:
    for name in group.list_commands(parent):
        command = group.get_command(parent, name)
        context = click.Context(command, parent, name)
        click.echo(f"\n## {context.command_path}\n\n```text\n{command.get_help(context)}\n```")
        if isinstance(command, click.Group):
            describe(command, context)


click.echo(INTRODUCTION, nl=False)
describe(main, click.Context(main, info_name="publisher", terminal_width=110, help_option_names=[]))
