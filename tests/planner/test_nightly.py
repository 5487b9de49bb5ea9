"""The nightly workflow's own commands, with the real builder, against the loopback Hub."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest
import yaml

from publisher.nightly.files import WORKFLOW_FILE, workflow_text
from tests.hub import WRITE_TOKEN

ROOT = Path(__file__).parents[2]
WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/nightly.yml").read_text("utf-8"))
SETTINGS = {
    "vars.PUBLISH_TO": "hf://acme",
    "vars.PUBLISH_SIGSTORE": "",
    "vars.PUBLISH_RUNNER_PER || 'variant'": "variant",
    "vars.PUBLISH_TRUSTED == 'true' && matrix.job.repository || ''": "",
    "github.workspace": "",
    "secrets.HF_TOKEN": WRITE_TOKEN,
}


def run_job(name, entry=None):
    """On a fresh runner. Gives what the job wrote to its outputs or its summary."""
    (step,) = (
        step for step in WORKFLOW["jobs"][name]["steps"] if step.get("run", "").startswith("publisher ")
    )
    values = SETTINGS | {f"matrix.job.{key}": value for key, value in (entry or {}).items()}
    variables = {
        key: re.sub(r"\$\{\{ (.*?) \}\}", lambda match: values[match[1]], value)
        for key, value in (WORKFLOW["env"] | step["env"]).items()
    }
    with tempfile.TemporaryDirectory() as home:
        output = Path(home, "output")
        output.touch()
        runner = {
            "PUBLISHER_CACHE": f"{home}/publisher-cache",
            "HOME": home,
            "GITHUB_OUTPUT": str(output),
            "GITHUB_STEP_SUMMARY": str(output),
        }
        runner["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["bash", "-ec", step["run"]], env=os.environ | variables | runner, check=True)
        assert not list(Path(home).glob("publisher-cache/components/*"))
        return output.read_text("utf-8")


def run_night(hub):
    hub.log.clear()
    outputs = dict(line.split("=", 1) for line in run_job("plan").splitlines())
    for job, matrix in (("publish", "builds"), ("overview", "overviews")):
        for entry in json.loads(outputs[matrix]):
            run_job(job, entry)
    assert "3 of 3 variants up to date" in run_job("summary")
    return [f"{entry['model']}:{entry['variant']}" for entry in json.loads(outputs["builds"])]


def large_files(hub):
    return {
        (repo.id, file.sha256): file.size
        for repo in hub.repos.values()
        for branch in repo.branches
        for file in repo.at(branch).files.values()
        if file.lfs
    }


def uploaded(hub):
    return sum(request.received for request in hub.requests("upload"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the workflow runs on Linux")
def test_three_nights_send_exactly_what_changed(hub, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commit = hub.seed("upstream/vae", tiny("vae"))
    head = f"license: mit\nsource: {{repo: upstream/vae, revision: {commit}}}\n"
    Path("a.yaml").write_text(f"name: a\n{head}variants: {{cpu: {{}}, generic: {{target: generic}}}}")
    Path("b.yaml").write_text(f"name: b\n{head}variants: {{cpu: {{}}}}")
    Path("registry.yaml").write_text("recipes: [a.yaml, b.yaml]\naliases: {a: {default: cpu}}")
    sources = large_files(hub)

    assert run_night(hub) == ["a:cpu", "a:generic", "b:cpu"]
    first = large_files(hub)
    assert uploaded(hub) == sum(first[key] for key in first.keys() - sources.keys()) > 0
    assert len(hub.requests("commit")) == 3 + 2

    assert run_night(hub) == []
    assert {(request.method, request.route) for request in hub.log} == {
        ("GET", route) for route in ("refs", "resolve", "model_info")
    }

    Path("b.yaml").write_text(f"name: b\n{head}variants: {{cpu: {{precisions: {{vae_decoder: fp16}}}}}}")
    assert run_night(hub) == ["b:cpu"]
    decoder = [file for path, file in hub.repos["acme/b"].at("cpu").files.items() if "decoder/" in path]
    assert uploaded(hub) == sum(file.size for file in decoder if file.lfs)
    assert [sorted(request.paths) for request in hub.requests("commit")] == [
        [
            "README.md",
            "SHA256SUMS",
            "manifest.json",
            "release.json",
            "vae_decoder/model.onnx",
            "vae_decoder/weights.pb",
        ],
        # On main, the same two files are listed and not sent again.
        [
            "README.md",
            "SHA256SUMS",
            "manifest.json",
            "publisher.json",
            "vae_decoder/model.onnx",
            "vae_decoder/weights.pb",
        ],
    ]


def test_only_the_jobs_that_write_can_ask_for_an_identity():
    assert WORKFLOW["permissions"] == {"contents": "read"}
    assert {name for name, job in WORKFLOW["jobs"].items() if "permissions" in job} == {"publish", "overview"}


def test_no_recipe_text_is_pasted_into_a_command():
    commands = [step.get("run", "") for job in WORKFLOW["jobs"].values() for step in job["steps"]]
    assert not [command for command in commands if "${{" in command]


def test_our_own_workflow_is_the_one_that_init_writes():
    assert (ROOT / WORKFLOW_FILE).read_text("utf-8") == workflow_text("${{ github.workspace }}", "HEAD")


def test_only_the_default_branch_publishes_and_only_githubs_runners_are_emptied():
    jobs = WORKFLOW["jobs"]
    assert "github.event.repository.default_branch" in jobs["plan"]["if"]
    assert all("plan" in job["needs"] for name, job in jobs.items() if name != "plan")
    assert all("vars.PUBLISH_RUNNER" in job["runs-on"] for job in jobs.values())
    deleting = [
        step["if"] for job in jobs.values() for step in job["steps"] if "rm -rf" in step.get("run", "")
    ]
    assert deleting == ["runner.environment == 'github-hosted'"]


@pytest.mark.parametrize(
    ("url", "source"),
    [
        ("https://ada:SECRET@example.org/acme/publisher.git", "https://example.org/acme/publisher.git"),
        ("ssh://git@example.org/acme/publisher", "https://example.org/acme/publisher"),
        ("https://example.org/${{ secrets.HF_TOKEN }}", "${{ vars.PUBLISHER_SOURCE }}"),
    ],
)
def test_init_sets_a_repository_up_and_loses_nothing(folder_site, monkeypatch, url, source):
    record = json.dumps({"url": url, "vcs_info": {"commit_id": "1" * 40}})
    installed = types.SimpleNamespace(read_text=lambda name: record)
    monkeypatch.setattr(
        "publisher.nightly.files.metadata", types.SimpleNamespace(distribution=lambda _: installed)
    )
    Path("recipes").mkdir()
    folder_site.write_recipe(file="recipes/a.yaml")
    Path("compose.yaml").write_text("services: {}")
    folder_site.run("init", "--nightly")

    assert yaml.safe_load(WORKFLOW_FILE.read_text())["env"]["PUBLISHER_SOURCE"] == source
    folder_site.run("publish")
    assert folder_site.served("") == 1
    Path("registry.yaml").write_text("mine")
    assert "exists" in folder_site.run("init", "--nightly", status=1).output
    folder_site.run("init", "--nightly", "--force")
    assert Path("registry.yaml").read_text() == "mine"


@pytest.mark.parametrize("linter", [["zizmor", "--offline"], ["actionlint"]])
def test_the_workflows_pass_the_linters(folder_site, linter):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if linter == ["actionlint"] and not shutil.which("actionlint"):
        pytest.skip("needs actionlint")
    folder_site.run("init", "--nightly")
    files = [WORKFLOW_FILE, *ROOT.glob(".github/workflows/*.yml")]
    subprocess.run([shutil.which(linter[0], path=path), *linter[1:], *files], check=True)
