import pytest

from tests.cli.in_process import run_command


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Like `cli`, but in this process. Use `cli` to test signals, limits, warnings or the environment."""
    monkeypatch.chdir(tmp_path)
    return run_command
