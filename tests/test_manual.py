"""The manual's commands run, its recipes load, and its links and messages exist."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
import yaml
from click.testing import CliRunner

from publisher.artifact.card import render_card
from publisher.cli.main import main
from publisher.recipe import as_written, variants
from publisher.recipe.catalog import WrittenCatalog, load_catalog
from publisher.recipe.loader import load_recipe
from publisher.recipe.spec import Card
from tests.bundles import make_bundle
from tests.drawing import built, mask, photo

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
every_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(code):
    """The arguments of each line that starts one of our programs."""
    for line in re.findall(r"^ *(publish(?:er)?(?: .*)?)$", code.replace("\\\n", " "), re.MULTILINE):
        program, *arguments = shlex.split(re.split(r" [|>]", line)[0], comments=True)
        yield ["publish"] * (program == "publish") + arguments


@every_page
def test_commands_and_their_options_exist(page):
    for _, code in blocks(page):
        for arguments in commands(code):
            command, context = main, click.Context(main)
            while isinstance(command, click.Group):
                command = command.get_command(context, arguments.pop(0))
            command.make_parser(context).parse_args(arguments)


@every_page
def test_recipes_load(page, tmp_path):
    for language, code in blocks(page):
        fields = yaml.safe_load(code) if language == "yaml" else {}
        for name in re.findall(
            r"(?:path|config|template|image): ([\w./-]+)|- ([\w./-]+\.yaml)", code if fields else ""
        ):
            file = tmp_path / "".join(name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch() if file.suffix else file.mkdir(exist_ok=True)
        if "source" in fields or "variants" in fields:
            head = {"name": "a", "license": "mit", "source": {"repo": "a/b"}}
            (tmp_path / "example.yml").write_text(yaml.safe_dump(head | fields))
            assert load_recipe(tmp_path / "example.yml").variants
        elif "recipes" in fields:
            (tmp_path / "example.yml").write_text(code)
            assert load_catalog(tmp_path / "example.yml").recipes


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / (path or page.name)
        assert file.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_every_field_is_documented():
    text = "".join((DOCS / f"{page}.md").read_text("utf-8") for page in ("recipes", "sampling", "cards"))
    models = (
        as_written.WrittenRecipe,
        as_written.WrittenSource,
        as_written.WrittenLora,
        as_written.WrittenEmbedding,
        as_written.WrittenSampling,
        as_written.WrittenSample,
        variants.Matrix,
        WrittenCatalog,
    )
    assert [name for model in models for name in model.model_fields if f"`{name}`" not in text] == []


def test_the_example_template_renders(tmp_path):
    (tmp_path / "card.md").write_text(dict(blocks(DOCS / "cards.md"))["jinja"])
    card = render_card(make_bundle().manifest, Card(template=tmp_path / "card.md"))
    assert "**demo** runs in [our demo](https://example.org/demo).\n\n## Use it\n" in card


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(file.read_bytes()) for file in (ROOT / "publisher").rglob("*.py"))
    strings = "\n".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)
    )
    cells = re.findall(r"^\| (`.*?`) \|", (DOCS / "troubleshooting.md").read_text("utf-8"), re.MULTILINE)
    assert len(cells) > 30
    assert [part for cell in cells for part in re.findall("`(.*?)`", cell) if part not in strings] == []


def test_the_command_reference_is_current():
    printed = subprocess.check_output([sys.executable, DOCS / "write_cli_reference.py"], text=True)
    assert printed == (DOCS / "cli.md").read_text("utf-8"), "run `make docs`"


@pytest.mark.slow
def test_the_getting_started_pages_from_top_to_bottom(tiny, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny("sd15"), "my-model")
    shutil.copytree(built(tiny("sdxl-base")), "sdxl")
    shutil.copytree(built(tiny("sdxl-refiner")), "refiner")
    photo().save("photo.png")
    mask().save("mask.png")
    for language, code in blocks(DOCS / "publishing.md") + blocks(DOCS / "pulling.md"):
        if language == "yaml":
            Path("registry.yaml").write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for arguments in commands(code):
                result = CliRunner().invoke(main, arguments, catch_exceptions=False)
                assert result.exit_code == 0, f"{arguments}: {result.output}"
    assert {"try.png", "lighthouse.png", "fox-2.png", "fox.png", "art.png", "door.png"} <= {
        path.name for path in tmp_path.iterdir()
    }
