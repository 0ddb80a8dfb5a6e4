"""The docs' claims that can be checked mechanically."""

import re
from pathlib import Path

import typer

from mqa_deploy.cli import app

ROOT = Path(__file__).parents[1]


def test_every_fault_names_tests_that_exist():
    rows = re.findall(r"^\| (\d+) \|.*\|(.*)\|$", (ROOT / "docs/guarantees.md").read_text(), re.M)
    defined = {
        name for path in ROOT.glob("tests/**/test_*.py") for name in re.findall(r"def (test_\w+)", path.read_text())
    }
    assert [int(number) for number, _ in rows] == list(range(1, 24))
    for _, cell in rows:
        assert (named := set(re.findall(r"test_\w+", cell))) and named <= defined


def test_every_command_and_option_is_documented():
    page = (ROOT / "docs/cli.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        assert f"## {name}" in page
        for option in command.params:
            assert option.param_type_name == "argument" or any(
                flag in page for flag in option.opts + option.secondary_opts
            )
