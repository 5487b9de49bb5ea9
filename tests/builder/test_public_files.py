"""Only what is meant leaves the machine, and a build never replaces what it reads."""

import inspect
import json
import shutil

import diffusers
import pytest
import transformers

import publisher
from publisher import schedulers
from publisher.builder import public_fields
from publisher.errors import BuildError
from publisher.networks.kinds import kind_of
from tests.building import build, write_recipe
from tests.bundles import read_tree

PDF = b"%PDF-1.4\r\n\xff\r\n"


def with_secrets(value):
    if not isinstance(value, dict):
        return value
    secrets = {"note": "made from SECRET", "mirror": {"url": "https://SECRET@example.org"}}
    return {
        key: with_secrets(item) if key.endswith("_config") else item for key, item in value.items()
    } | secrets


@pytest.mark.parametrize("family", ["sd15", "sdxl-base"])
def test_notes_in_configs_and_files_beside_them_are_left_behind(tiny, tmp_path, family):
    source = shutil.copytree(tiny(family), tmp_path / "source")
    for file in (
        source / "model_index.json",
        *source.glob("*/*config.json"),
        *source.glob("*/special*.json"),
    ):
        file.write_text(json.dumps(with_secrets(json.loads(file.read_text()))))
    for name in (
        "license_key.txt",
        "license.key",
        "LICENSE.bak",
        "notice_to_legal.docx",
        "tokenizer/notes.txt",
    ):
        (source / name).write_text("SECRET")
    licences = {"LICENSE.pdf": PDF, "NOTICE": "terms\r\n".encode("utf-16"), "License.md": b"terms\r\n"}
    for name, data in licences.items():
        (source / name).write_bytes(data)

    files = read_tree(build(tmp_path / "a", source))
    assert [name for name, data in files.items() if b"SECRET" in data] == []
    assert {name: files[name] for name in licences} == licences | {"License.md": b"terms\n"}
    clean = read_tree(build(tmp_path / "b", tiny(family)))
    assert {name: data for name, data in clean.items() if "/" in name}.items() <= files.items()


def test_every_field_that_the_classes_take_is_published():
    def taken(*classes):
        return {name for each in classes for name in inspect.signature(each).parameters}

    assert taken(diffusers.UNet2DConditionModel) == kind_of("UNet2DConditionModel").public_fields.keys()
    assert taken(diffusers.AutoencoderKL) == kind_of("AutoencoderKL").public_fields.keys()
    assert taken(*(getattr(diffusers, name) for name in schedulers.CLASSES)) <= public_fields.SCHEDULER.keys()
    common = transformers.PreTrainedConfig().to_dict().keys()
    text, vision = transformers.CLIPTextConfig(), transformers.CLIPVisionConfig()
    assert text.to_dict().keys() - common <= kind_of("CLIPTextModel").public_fields.keys()
    assert (
        vision.to_dict().keys() - common
        <= kind_of("StableDiffusionSafetyChecker").public_fields["vision_config"].keys()
    )


@pytest.mark.parametrize("through", ["itself", "a link", "links inside"])
def test_a_build_does_not_replace_its_own_source(tiny, tmp_path, through):
    artifact = source = build(tmp_path, tiny("sd15"), check="none")
    if through == "a link":
        (source := tmp_path / "link").symlink_to(artifact)
    elif through == "links inside":
        (source := tmp_path / "links").mkdir()
        for child in artifact.iterdir():
            (source / child.name).symlink_to(child)
    before = read_tree(artifact)
    recipe = write_recipe(tmp_path, source, {"v": {}}, components=["text_encoder"])
    with pytest.raises(BuildError, match="would be replaced, and the recipe reads"):
        publisher.build(recipe, tmp_path / "out")
    assert read_tree(artifact) == before
