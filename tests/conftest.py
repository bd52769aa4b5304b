from typing import NamedTuple

import pytest
from toys import QUICK, write_photos

import capsulate


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes, with a train and a test folder. No test may change it."""
    return write_photos(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def trained(photos, tmp_path_factory):
    """A finished run on `photos`. No test may change it."""
    return capsulate.train(photos, out=tmp_path_factory.mktemp("runs") / "run", report=False, **QUICK | {"epochs": 8})


@pytest.fixture
def command(capsys):
    """Run the command in this process."""
    from capsulate.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Finished(stop.value.code, *capsys.readouterr())

    return run
