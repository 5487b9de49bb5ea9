import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from publisher import events
from publisher.cli import schema
from publisher.cli.main import main
from publisher.cli.render import print_table
from publisher.errors import PublisherError

COMMANDS = main.list_commands(click.Context(main))
SCRIPTS = Path(sys.executable).parent


@pytest.fixture
def run(monkeypatch):
    """Runs a function as the body of a command."""

    def run(body, **environment):
        monkeypatch.setattr(schema.command, "callback", lambda kind: body())
        return CliRunner().invoke(main, ["schema"], env={"PUBLISHER_DEBUG": None} | environment)

    return run


def raising(error):
    def body():
        raise error

    return body


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (PublisherError("No such \x1b[2Jthing."), 1, "error: No such \\x1b[2Jthing.\n"),
        (PermissionError(13, "Permission denied", "out"), 1, "error: out: Permission denied\n"),
        (KeyboardInterrupt(), 130, "error: Interrupted. Run the command again to finish the job.\n"),
    ],
)
def test_a_failure_is_one_message(run, error, status, message):
    result = run(raising(error))
    assert (result.exit_code, result.stdout, result.stderr) == (status, "", message)


def test_debugging_shows_the_exception(run):
    assert isinstance(run(raising(PublisherError()), PUBLISHER_DEBUG="1").exception, PublisherError)


def test_a_log_gets_one_plain_line_for_each_step_and_none_on_stdout(run):
    def body():
        with events.step("Writing [unet]", 2_500_000) as advance:
            for _ in range(100):
                advance(25_000)
        events.notice("Mind the gap.")
        print_table(["A", "B"], [["long cell", 1]])

    result = run(body)
    assert re.fullmatch(r"Writing \[unet\] \(2.5 MB, [\d.]+ s\)\nnote: Mind the gap.\n", result.stderr)
    assert result.stdout == "A          B\nlong cell  1\n"


def test_an_unknown_command_gets_a_suggestion():
    assert "'generate'" in CliRunner().invoke(main, ["generat"]).stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name):
    assert "Example" in CliRunner().invoke(main, [name, "--help"]).stdout


def test_help_imports_nothing_heavy():
    heavy = "{'torch', 'numpy', 'onnx', 'onnxruntime', 'huggingface_hub', 'rich', 'jinja2'}"
    code = f"""
import sys
from publisher.cli.main import main
main(["--help"], standalone_mode=False)
print({heavy} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")


def test_publish_is_a_program_with_the_same_boundary(tmp_path):
    result = subprocess.run(
        [SCRIPTS / "publish", "absent.yaml"], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.returncode == 1
    assert result.stderr.startswith("error: absent.yaml does not exist.")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("bash"), reason="needs bash 4.4")
def test_completion_in_bash():
    script = """
        eval "$(publisher completion bash)"
        COMP_WORDS=(publisher gen); COMP_CWORD=1; _publisher_completion publisher
        COMP_WORDS=(publish --var); _publish_completion publish
        echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    assert (
        subprocess.check_output(["bash", "-c", script], text=True, env=environment) == "generate --variant\n"
    )
