"""The build key covers the code that a variant uses, and no other."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import publisher
from publisher import code_hashes
from publisher.networks.kinds import all_kinds

PACKAGE = Path(publisher.__file__).parent
EVERYTHING = code_hashes.files_used([*code_hashes.FEATURES, *(kind.folder for kind in all_kinds())])


def tree_without_docstrings(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(getattr(node, "body", None), list):
            node.body = [
                each
                for each in node.body
                if not isinstance(each, ast.Expr) or not isinstance(each.value, ast.Constant)
            ]
    return ast.dump(tree)


def test_only_comments_and_docstrings_are_left_out_of_a_hash():
    for file in EVERYTHING:
        source = file.read_text("utf-8")
        # A body may have been a docstring alone.
        kept = code_hashes.without_prose(source)
        filled = code_hashes._PROSE.sub(
            lambda match: match[0].partition('"""')[0] + "...\n" if '"""' in match[0] else "", source
        )
        assert tree_without_docstrings(filled) == tree_without_docstrings(source), file
        assert not re.search(r'(?m)^ *("""|#)', kept), file


def test_every_entry_names_code_that_exists():
    for entry in (*code_hashes._ALWAYS, *code_hashes._TRACING, *sum(code_hashes.FEATURES.values(), ())):
        assert code_hashes._files(entry), entry


KEYS = """
import json, sys
from publisher.build_key import build_key
from publisher.recipe.loader import load_recipe
from publisher.sources.locations.pinning import pin
recipe = load_recipe(sys.argv[1])
parts = ["sd15", "unet", "clip_text", "autoencoder_kl"]
print(*(build_key(recipe, tag, pin(recipe), "quick", parts) for tag in recipe.variants))
"""
RECIPE = f"""
name: x
license: mit
source: {{repo: a/b, revision: "{"a" * 40}"}}
variants:
  plain: {{}}
  int8: {{precision: int8}}
  cuda: {{precision: fp16, target: cuda}}
  ir: {{target: openvino, format: openvino}}
"""
ALL = {"plain", "int8", "cuda", "ir"}


@pytest.fixture(scope="module")
def keys_after(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    shutil.copytree(PACKAGE, folder / "publisher")
    (folder / "recipe.yaml").write_text(RECIPE)

    def keys(file="__init__.py", old="", new=""):
        path = folder / "publisher" / file
        source = path.read_text("utf-8")
        assert old in source
        path.write_text(source.replace(old, new, 1) if old else source + new, "utf-8")
        try:
            printed = subprocess.check_output(
                [sys.executable, "-B", "-c", KEYS, "recipe.yaml"], cwd=folder, text=True
            )
        finally:
            path.write_text(source, "utf-8")
        return dict(zip(("plain", "int8", "cuda", "ir"), printed.split(), strict=True))

    before = keys()
    return lambda *change: {tag for tag, key in keys(*change).items() if key != before[tag]}


@pytest.mark.parametrize(
    ("change", "rebuilt"),
    [
        (("graph/emitter.py", "", "CHANGED = 1\n"), ALL),
        (("graph/emitter.py", '"""Adds nodes', '# Why.\n\n"""It adds nodes'), set()),
        (("networks/unet/calls.py", "", "CHANGED = 1\n"), ALL),
        (("networks/controlnet/calls.py", "", "CHANGED = 1\n"), set()),
        (("sources/locations/link_download.py", "", "CHANGED = 1\n"), set()),
        (("sources/changes/lora.py", "", "CHANGED = 1\n"), set()),
        (("quantization/calibration.py", "", "CHANGED = 1\n"), {"int8"}),
        (("builder/openvino_ir.py", "", "CHANGED = 1\n"), {"ir"}),
        (("targets/providers.py", "(320, 640, 1280)", "(320, 640)"), {"cuda"}),
        (("precisions.py", "tolerance=2e-2", "tolerance=1e-2"), {"cuda"}),
        (("families/sdxl.py", "context_width=2048", "context_width=2049"), set()),
        (("families/sd1.py", "prompt_length=77", "prompt_length=78"), ALL),
    ],
)
def test_a_change_rebuilds_the_variants_that_use_it(keys_after, change, rebuilt):
    assert keys_after(*change) == rebuilt


def test_a_network_brings_those_that_it_takes_code_from():
    folders = {file.parent.name for file in code_hashes.files_used(["controlnet"])}
    assert {"controlnet", "unet"} <= folders and "clip_text" not in folders
