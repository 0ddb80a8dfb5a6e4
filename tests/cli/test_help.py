"""--help is written for people who do not know Python."""

import re

import pytest
import typer

from mqa_deploy.cli import app
from tests.cli.in_process import run_command

COMMANDS = typer.main.get_command(app).commands
PYTHON_TYPE = re.compile(r"\b(TEXT|INTEGER|FLOAT|PATH|BOOLEAN|RANGE|None)\b|<[\w\[\] ]+>")


def help_of(*command):
    return " ".join(run_command(*command, "--help").stdout.split())


def is_a_sentence(text):
    return text[0].isupper() and text.endswith(".") and len(text.split()) >= 3


def test_the_list_of_commands_shows_each_summary_whole():
    page = help_of()
    assert "..." not in page.partition("Commands:")[2] and not PYTHON_TYPE.search(page)
    for name, command in COMMANDS.items():
        summary = command.help.partition("\n\n")[0]
        assert is_a_sentence(summary) and f"{name} {summary}" in page


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_has_a_sentence_and_no_python_type(name):
    page = help_of(name)
    assert not PYTHON_TYPE.search(page)
    for parameter in COMMANDS[name].params:
        assert is_a_sentence(parameter.help), parameter.name
        assert getattr(parameter, "is_flag", False) or parameter.metavar in page, parameter.name
