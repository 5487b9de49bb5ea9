"""The commands of docs/registry.md and docs/nightly.md, from top to bottom."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def run_page(site, name, before=None):
    blocks = re.findall(r"^```sh\n(.*?)^```$", (DOCS / name).read_text("utf-8"), re.MULTILINE | re.DOTALL)
    assert blocks
    for line in "".join(blocks).splitlines():
        program, *arguments = shlex.split(line)
        if before:
            before(line)
        if program in ("publisher", "publish"):
            site.run(*["publish"] * (program == "publish"), *arguments)
        else:
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            subprocess.run([shutil.which(program, path=path), *arguments], check=True)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_registry_page(hub_site):
    hub_site.run("init", "sdxl-vae")
    recipe = Path("sdxl-vae.yaml")

    def second_release(line):
        if line.startswith("publisher diff"):
            recipe.write_text(re.sub("[0-9a-f]{40}", "a" * 40, recipe.read_text("utf-8")), encoding="utf-8")
            hub_site.run("publish", recipe, "--variant", "fp32-cpu")

    run_page(hub_site, "registry.md", second_release)
    assert Path("vae/model.sig").is_file()


def test_the_nightly_page(hub_site):
    shutil.copytree(DOCS.parent / "recipes", "recipes")
    hub_site.write_catalog(["recipes/sd15.yaml", "recipes/sdxl-vae.yaml"])
    run_page(hub_site, "nightly.md")
    assert hub_site.hub.repos["acme/sdxl-vae-onnx"].tags.keys() == {"fp32-cpu.r1"}
