"""Options that several commands take. Each is a decorator; the comment names the parameter it fills."""

import click

# as_json: bool
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

# variants: tuple[str, ...]
variant_option = click.option(
    "--variant",
    "variants",
    multiple=True,
    metavar="TAG",
    help="Only this variant, or those that match a pattern such as 'fp16-*'. May be repeated.",
)

# check: CheckLevel
check_option = click.option(
    "--check",
    type=click.Choice(["none", "quick", "full"], case_sensitive=False),
    default="quick",
    show_default=True,
    help="Compare with the source at small sizes (quick), also at the native size (full), or not at all.",
)
