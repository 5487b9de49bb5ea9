import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image

import publisher
from publisher.artifact.card import render_card
from publisher.artifact.checksums import entry_of
from publisher.artifact.front_page import FrontPage, frame_of
from publisher.artifact.manifest import (
    AppliedLora,
    CheckResult,
    ComponentRecord,
    Lineage,
    Origin,
    Port,
    SampleRecord,
    VariantRecord,
)
from publisher.artifact.summary import Summary
from publisher.cli.main import main
from publisher.errors import RecipeError
from publisher.families.known import FAMILIES
from publisher.recipe.spec import Card, Sample, Variant
from publisher.targets.providers import TARGETS
from tests.bundles import make_bundle
from tests.drawing import built, mask, photo, snippets, write_recipe

REPO = Origin(kind="repo", name="acme/base", revision="a" * 40, fingerprint="0")
FILE = Origin(kind="path", name="mine.safetensors", sha256="b" * 64, fingerprint="1")


def overview_of(manifests, repo_id, aliases):
    by_tag = {manifest.tag: manifest for manifest in manifests}
    featured = aliases.get("default", manifests[0].tag)
    page = FrontPage([*map(Summary.of, manifests)], by_tag.get, repo_id, aliases, featured)
    return page.render(frame_of(Card(), by_tag[featured], on_hub=bool(repo_id)))


def manifest(**fields):
    return make_bundle(**fields).manifest


def component(native, provider="CPUExecutionProvider", **fields):
    check = CheckResult(
        provider=provider,
        native=native,
        runtime="onnxruntime 1.2",
        cases=("batch 3",),
        relative_error=0.0012,
        tolerance=0.02,
    )
    port = Port(name="sample", dtype="float16", shape=("batch_size", 4))
    return {"unet": ComponentRecord(precision="fp16", inputs=(port,), outputs=(port,), check=check, **fields)}


def parsed(card):
    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return [
        each for token in markdown.parse(ModelCard(card).text) for each in (token, *(token.children or ()))
    ]


@pytest.mark.parametrize(
    ("lineage", "bases", "relation"),
    [
        (Lineage(source=REPO), ["acme/base"], "quantized"),
        (Lineage(source=FILE), ["stable-diffusion-v1-5/stable-diffusion-v1-5"], "finetune"),
        (Lineage(source=FILE, vae=REPO), ["stable-diffusion-v1-5/stable-diffusion-v1-5"], "finetune"),
        (Lineage(source=REPO, loras=[AppliedLora(origin=FILE, scale=1)]), ["acme/base"], "finetune"),
        (
            Lineage(source=REPO, vae=REPO.model_copy(update={"name": "a/vae"})),
            ["acme/base", "a/vae"],
            "merge",
        ),
    ],
)
def test_hub_metadata(lineage, bases, relation):
    assert ModelCard(render_card(manifest(lineage=lineage), Card(tags=("art",)))).data.to_dict() == {
        "license": "mit",
        "base_model": bases,
        "base_model_relation": relation,
        "library_name": "onnx",
        "pipeline_tag": "text-to-image",
        "tags": ["onnx", "stable-diffusion", "fp32", "cpu", "art"],
    }


def test_lineage_and_files():
    lineage = Lineage(
        source=REPO,
        ema=True,
        loras=[AppliedLora(origin=FILE, scale=0.8)],
        clip_skip=2,
        scheduler="DDIMScheduler",
    )
    described = manifest(lineage=lineage, left_out=("safety_checker",))
    card = render_card(described, Card())
    facts = [
        "a" * 40,
        "b" * 64,
        "EMA",
        "scale 0.8",
        "Clip skip 2",
        "DDIMScheduler",
        "**left out**",
        described.digest,
    ]
    assert all(fact in card for fact in facts + [entry.sha256 for entry in described.files.values()])


def test_a_card_claims_only_what_ran():
    cuda = {"variant": Variant(precision="fp16", target="cuda"), "check": "quick"}
    stood_in = render_card(manifest(**cuda, components=component(False)), Card())
    native = render_card(manifest(**cuda, components=component(True, "CUDAExecutionProvider")), Card())
    assert "**Not run on CUDAExecutionProvider.**" in stood_in
    assert "| CPUExecutionProvider (stand-in), onnxruntime 1.2 |" in stood_in
    assert "| Checked | on the CPU as a stand-in |" in stood_in
    assert "| Checked | on CUDAExecutionProvider |" in native
    assert "Not run on" not in native
    assert "| 0.0012 | 0.02 |" in native
    assert "**Not checked.**" in render_card(manifest(check="none"), Card())


@pytest.mark.parametrize(
    ("license", "family", "dated"),
    [
        ("creativeml-openrail-m", "sd15", "August 22, 2022"),
        ("openrail++", "sd21", "November 24, 2022"),
        ("openrail++", "sdxl-base", "July 26, 2023"),
    ],
)
def test_an_openrail_licence_goes_along(license, family, dated):
    bare = manifest(license=license, family=family)
    for card in (render_card(bare, Card()), overview_of([bare], None, {})):
        assert dated in card
        assert card.count("To provide medical advice") == 2
    with_file = render_card(bare.model_copy(update={"files": {"LICENSE.md": entry_of(b"")}}), Card())
    assert "[LICENSE.md](./LICENSE.md)" in with_file
    assert with_file.count("To provide medical advice") == 1


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> &amp; <!--",
        "![x](http://example.org/x.png) [y]: z",
        "a | b \\| `c` ``d`` \\",
        "*a* _b_ __c__ ~~d~~ $e$",
        "# a\n---\nlicense: mit\n```\n",
        "1. {{ 7 * 7 }}",
        "- a",
        "===",
    ],
)
def test_other_peoples_text_stays_text(text):
    def card_with(words):
        source = Origin(kind="url", name=words, file=words, fingerprint="0")
        described = manifest(
            lineage=Lineage(source=source),
            components=component(True, safeguards=(words,)),
            pipeline="StableDiffusionPipeline",
            samples=[SampleRecord(sample=Sample(prompt=words), picture="a.png", reference="b.png", psnr=1)],
        )
        described.components.update(
            dict.fromkeys(("text_encoder", "vae_decoder"), described.components["unet"])
        )
        return render_card(described, Card(text=words, tags=(words,)))

    def structure(card):
        plain = ("text", "code_inline")
        return [
            token.type
            for token in parsed(card)
            if token.type not in plain and "code>" not in token.content[:7]
        ]

    card, line = card_with(text), " ".join(text.split())
    assert structure(card) == structure(card_with("plain"))
    assert sum(line in token.content for token in parsed(card) if token.type in ("text", "code_inline")) == 7
    assert (ModelCard(card).data.license, ModelCard(card).data.tags[-1]) == ("mit", line)


def test_a_repacked_export_is_not_said_to_take_any_size():
    card = render_card(manifest(repacked=True), Card())
    assert "| Pictures | as the original export allows |" in card


def test_a_maintainers_template(tmp_path):
    template = tmp_path / "card.md"
    template.write_text(
        "{% extends 'variant.md' %}{% block summary %}# Our {{ text }}\n{% endblock %}", "utf-8-sig"
    )
    card = ModelCard(render_card(manifest(), Card(text="*best*", template=template)))
    assert card.text.lstrip().startswith("# Our \\*best\\*\n")
    assert "## Licence" in card.text
    assert card.data.license == "mit"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\n{% if %}", r"card\.md:2: "),
        ("{{ manifest.nmae }}", "nmae"),
        ("{{ text.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_broken_template(tmp_path, source, cause):
    (tmp_path / "card.md").write_text(source)
    with pytest.raises(RecipeError, match=cause):
        render_card(manifest(), Card(template=tmp_path / "card.md"))


def test_the_overview_leads_with_the_default():
    gpu = manifest(
        tag="gpu",
        variant=Variant(precision="fp16", target="cuda", size=(512, 768)),
        components=component(False),
    )
    card = overview_of([manifest(), gpu], "acme/demo", {"default": "gpu"})
    first, second = (line for line in card.splitlines() if line.startswith("| ["))
    assert first.startswith(
        "| [`gpu`](https://huggingface.co/acme/demo/tree/gpu) (also `default`) | NVIDIA GPUs | fp16 | 512x768"
    )
    assert first.endswith("| the CPU as a stand-in |")
    assert second.endswith("| **not checked** |")


@pytest.mark.parametrize("target", TARGETS)
def test_the_snippets_of_providers_that_are_not_here_at_least_compile(target):
    card = render_card(manifest(variant=Variant(target=target)), Card(), "acme/demo")
    blocks = [token.content for token in parsed(card) if token.info == "python"]
    assert len(blocks) >= 2
    for block in blocks:
        compile(block, "README.md", "exec")


def run_snippets(card, heading):
    for language, code in snippets(card, heading):
        Path("picture.png").unlink(missing_ok=True)
        if language == "python":
            exec(code, {})
        else:
            result = CliRunner().invoke(main, [*shlex.split(code)[1:], "--steps", "4"])
            assert result.exit_code == 0, result.output
        if heading == "With publisher":
            with Image.open("picture.png") as picture:
                assert picture.size == (64, 64)


def test_the_snippets_of_a_hub_card_run(tiny, hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    publisher.publish(
        [write_recipe(tmp_path / "r.yaml", tiny("sd21"), {"v": {}})], to="hf://acme", check="none"
    )
    card = (publisher.pull("acme/tiny:v") / "README.md").read_text("utf-8")
    assert 'load_pipeline("acme/tiny:v")' in card
    run_snippets(card, "With publisher")
    run_snippets(card, "With onnxruntime")
    assert capsys.readouterr().out == "(1, 3, 512, 512)\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "variant", "headings"),
    [
        ("vae", {"precision": "fp16"}, ["With onnxruntime"]),
        ("sd15", {"size": "64x64", "batch": 2}, ["With publisher", "With onnxruntime"]),
        ("sd15-inpaint", {}, ["With publisher"]),
        ("sdxl-refiner", {}, ["With publisher"]),
        (
            "sdxl-base",
            {"precision": "fp16", "target": "openvino", "format": "openvino"},
            ["With publisher", "With OpenVINO"],
        ),
    ],
)
def test_the_snippets_of_a_folders_card_run(tiny, family, variant, headings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(built(tiny(family), **variant), tmp_path / "model")
    photo().save("photo.png")
    mask().save("mask.png")
    for heading in headings:
        run_snippets((folder / "README.md").read_text("utf-8"), heading)


DEV = FAMILIES["flux1-dev"]


@pytest.mark.parametrize(
    "fields",
    [
        {"family": DEV.name, "pipeline": "FluxPipeline"},
        {
            "family": None,
            "pipeline": None,
            "lineage": Lineage(source=REPO.model_copy(update={"name": DEV.repo})),
        },
    ],
    ids=["fine-tune", "lone VAE"],
)
def test_a_freer_licence_in_the_recipe_does_not_hide_the_familys(fields, tmp_path):
    (tmp_path / "card.md").write_text("Ours alone")
    claimed = manifest(license="apache-2.0", **fields)
    for card in (
        render_card(claimed, Card()),
        render_card(claimed, Card(template=tmp_path / "card.md")),
        overview_of([manifest(tag="a-free-one"), claimed], "acme/demo", {}),
    ):
        data, text = ModelCard(card).data, ModelCard(card).text
        assert (data.license, data.license_name, data.license_link) == (
            "other",
            DEV.license_name,
            DEV.license_link,
        )
        assert "flux" in data.tags
        assert f"]({DEV.license_link}) apply too" in text
        assert "**Not for commercial use**" in text
        assert f"**Gated source:** [{DEV.repo}]" in text


def test_a_card_names_a_gated_part_and_the_familys_use_restrictions():
    card = render_card(manifest(lineage=Lineage(source=FILE, text_encoder=REPO), gated=["acme/base"]), Card())
    assert "| Terms | **gated source**" in card
    assert "- `text_encoder` comes from [acme/base]" in card
    assert "`creativeml-openrail-m` apply too" in card
    assert "To provide medical advice" in card
    assert "Gated" not in render_card(manifest(), Card())


def test_weights_in_blocks_come_with_their_loss():
    (record,) = component(True, weights="int4").values()
    check = record.check.model_copy(update={"loss": 0.087, "loss_limit": 0.4})
    described = manifest(
        variant=VariantRecord(weights={"unet": "int4", "text_encoder": "float"}),
        components={"unet": record.model_copy(update={"check": check})},
    )
    card = render_card(described, Card())
    assert "| `unet` | int4 | 0.087 | 0.4 |" in card
    for each in (card, overview_of([described], None, {})):
        assert "fp32 with int4 weights" in each
        assert "int4" in ModelCard(each).data.tags


@pytest.mark.parametrize(
    ("family", "offered"),
    [("flux2-klein-4b", False), ("z-image-turbo", False), ("flux1-schnell", True), ("sd35-medium", True)],
)
def test_the_card_of_a_transformer_family(tiny, family, offered, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(built(tiny(family), size="64x64"), tmp_path / "model")
    card = (folder / "README.md").read_text("utf-8")
    assert ("### With optimum\n" in card) == offered
    assert ("max_sequence_length=256" in card) == (family == "flux1-schnell")
    assert ("Gated source" in card) == FAMILIES[family].is_gated
    assert "unet" not in card.lower()
    if family == "flux2-klein-4b":
        run_snippets(card, "With publisher")
        run_snippets(card, "With onnxruntime")
