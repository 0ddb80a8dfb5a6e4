import pytest
from typer.testing import CliRunner

from mqa_deploy.cli import app
from mqa_deploy.demo import ONNX


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """Runs the command in this process, which is quicker, and in an empty folder. A DeployError is raised."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, model=ONNX):
        done = CliRunner().invoke(app, ["predict", str(model), *map(str, arguments)], catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    return run
