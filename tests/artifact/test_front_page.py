"""The card on main, and what a recipe and a catalogue add to every card."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import publisher
from publisher.artifact.verification import verify_folder
from publisher.errors import PublisherError
from tests.building import build, manifest_of
from tests.drawing import snippets
from tests.sources.support import original_checkpoint, save

BOTH = ["fp32-cpu", "fp16-cuda"]
CARD = {"text": "[a](b) *c*", "markdown": "- see [the demo](https://example.org)\n- or not", "tags": ["sea"]}


def card_on(site, branch="main"):
    repository = site.repository
    return repository.read(repository.refs.branches[branch], "README.md").decode()


def test_the_maintainers_words_lead_every_card_and_outlast_commands_that_have_no_recipe(site, tmp_path):
    for revision in (1, 2):
        site.publish(revision, BOTH, {"card": CARD})
    site.run("rollback", "demo:fp32-cpu", "--from", site.to)
    site.run("retire", "demo:fp16-cuda", "--from", site.to, "--yes")
    site.run("copy", "demo:fp32-cpu", "--from", site.to, "--to", tmp_path / "mirror")
    for text in (card_on(site), card_on(site, "fp32-cpu"), card_on(type(site)(str(tmp_path / "mirror")))):
        card = ModelCard(text)
        assert card.text.split("\n\n")[1:3] == [r"\[a\](b) \*c\*", CARD["markdown"]]
        assert "sea" in card.data.tags
        assert "fp16-cuda" not in text and f"{1:040x}" in text


def test_new_words_build_nothing(site):
    site.publish(1)
    assert site.publish(1, recipe={"card": CARD, "base_model": "acme/base"}).status == "updated"
    assert len(site.built) == 1
    for branch in ("main", "fp32-cpu"):
        card = ModelCard(card_on(site, branch))
        assert (card.data.base_model, card.data.base_model_relation) == (["acme/base"], "finetune")
        assert CARD["markdown"] in card.text


def test_a_template_is_rendered_once_and_its_standard_sections_stay_current(hub_site):
    Path("front.md").write_text(
        '{% extends "overview.md" %}{% block samples %}\n\nAsk {{ repo_id }} for {{ 6 * 7 }}.\n{% endblock %}'
    )
    hub_site.publish(1, BOTH, {"card": {"overview_template": "front.md"}})
    Path("front.md").unlink()
    hub_site.run("retire", "acme/demo:fp16-cuda", "--yes")
    hub_site.run("copy", "acme/demo", "--all", "--to", "hf://mirror")
    for namespace in ("acme", "mirror"):
        page = hub_site.hub.read(f"{namespace}/demo", "README.md", "main").decode()
        assert f"Ask {namespace}/demo for 42." in page
        assert "Which variant do I want?" in page and "fp16-cuda" not in page


def test_a_template_cannot_drop_the_terms_of_a_restricted_model(folder_site):
    Path("front.md").write_text("Free for all")
    folder_site.publish(1, recipe={"license": "cc-by-nc-4.0", "card": {"overview_template": "front.md"}})
    assert "**Not for commercial use**" in card_on(folder_site)


@pytest.mark.parametrize("field", ["template", "overview_template"])
def test_a_template_cannot_reach_pydantics_loaders(folder_site, field):
    Path("own.md").write_text('{{ manifest.lineage.parse_file("recipe.yaml") }}')
    with pytest.raises(PublisherError, match=r"parse_file.*unsafe"):
        folder_site.publish(1, recipe={"card": {field: "own.md"}})


def test_each_kind_of_hardware_gets_the_variant_that_pull_would_choose(folder_site):
    cuda = {"target": "cuda"}
    variants = {
        "a": cuda,
        "b": cuda | {"precision": "fp16", "size": 64},
        "c": cuda | {"precision": "fp16"},
        "d": {},
    }
    folder_site.publish(1, variants)
    rows = card_on(folder_site).partition("| For | Take |")[2].split("\n\n")[0].splitlines()[2:]
    assert [row.split(" | ")[:2] for row in rows] == [["| any CPU", "`d`"], ["| NVIDIA GPUs", "`c`"]]
    assert manifest_of(folder_site.pull("", target="cuda"))["tag"] == "c"


def test_variants_of_different_sources_each_have_their_own_lineage(folder_site):
    folder_site.publish(1)
    folder_site.publish(1, ["fp16-cuda"], {"source": {"repo": "other/model", "revision": "f" * 40}})
    card = ModelCard(card_on(folder_site))
    assert card.data.base_model == ["upstream/model", "other/model"]
    assert "base_model_relation" not in card.data.to_dict()
    first, second = card.text.partition("## Lineage")[2].split("`fp16-cuda`, under")
    assert "other/model" not in first and "upstream/model" not in second


def test_the_download_command_gives_the_whole_variant(hub_site, hub):
    hub_site.publish(1)
    ((_, command),) = snippets(card_on(hub_site), "Download")
    assert [("sh", command)] == snippets(card_on(hub_site, "fp32-cpu"), "Download")
    program, *arguments = shlex.split(command)
    environment = os.environ | {"HF_ENDPOINT": hub.url.replace("127.0.0.1", "localhost")}
    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True, env=environment)
    assert hub_site.revision_in("model") == 1


def test_cards_say_where_publisher_comes_from(site):
    site.publish(1)
    assert "not on PyPI" in card_on(site) and "pip install publisher" not in card_on(site)
    site.write_catalog(publisher_url="https://example.org/acme/publisher.git")
    publisher.publish()
    for branch in ("main", "fp32-cpu"):
        ((_, command),) = snippets(card_on(site, branch), "Install publisher")
        assert shlex.split(command)[2] == "publisher[generate] @ git+https://example.org/acme/publisher.git"
    site.write_catalog(publisher_url="https://me:secret@example.org/publisher.git")
    with pytest.raises(PublisherError, match="no password") as refusal:
        publisher.publish()
    assert "secret" not in str(refusal.value)


def test_a_licence_file_goes_along_and_the_sources_own_stays(tiny, tmp_path):
    source = Path(shutil.copytree(tiny("vae"), tmp_path / "source"))
    (source / "License.txt").write_text("theirs\n")
    (tmp_path / "my terms.TXT").write_bytes(b"\xef\xbb\xbfmine\r\n")
    folder = build(tmp_path, source, check="none", license_file="my terms.TXT")
    files = {file.name: file.read_bytes() for file in folder.glob("[Ll]*")}
    assert files == {"LICENSE.txt": b"mine\n", "LICENSE-SOURCE.txt": b"theirs\n"}
    assert not verify_folder(folder).differences
    assert "[LICENSE.txt](./LICENSE.txt)" in (folder / "README.md").read_text("utf-8")


def test_a_single_files_licence_does_not_displace_the_openrail_text(tiny, tmp_path):
    file = save(original_checkpoint(tiny("sd15")), tmp_path / "mine.safetensors")
    (tmp_path / "terms").write_text("mine")
    stated = {"license": "other", "license_name": "my terms", "license_link": "https://example.org/terms"}
    stated |= {"license_file": "terms", "base_model": "acme/base", "components": ["text_encoder"]}
    folder = build(tmp_path, {"path": str(file), "config": str(tiny("sd15"))}, check="none", **stated)
    card = ModelCard((folder / "README.md").read_text("utf-8"))
    assert (card.data.license_name, card.data.base_model) == ("my-terms", ["acme/base"])
    assert (folder / "LICENSE").read_text() == "mine" and "The licence in full" in card.text
