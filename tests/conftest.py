import gc
import os
import struct
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from filelock import FileLock
from toys import QUICK, write_photos

import capsulate
from capsulate.data.readers.named import NAMED
from capsulate.models.own_networks import RECIPES
from capsulate.models.registry import MODELS
from capsulate.nn.routing import VARIANTS
from capsulate.ops.trials import kernels
from capsulate.options.models import MODEL_OPTIONS


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def pytest_configure(config):
    """Workers inherit this. With a thread for every core in each, they would mostly wait for each other."""
    if config.getoption("numprocesses", None):
        os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}


def pytest_collection_finish():
    """Tracing and compiling make millions of objects, and each collection would walk through all of torch again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton takes its frozen objects for leaks


@pytest.fixture(scope="session", autouse=True)
def _kernels_compiled_once(tmp_path_factory):
    """Each worker compiles another kernel into the cache, and then loads the rest."""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        operators = ["em_layer", "dynamic_routing", "winograd", "int8_linear", "vote_sums", "em_routing"]
        for operator in operators[:: -1 if int(worker[2:]) % 2 else 1]:
            with FileLock(tmp_path_factory.getbasetemp().parent / f"{operator}.lock"):
                kernels(operator, "cpu").warm_up(True)


@pytest.fixture(scope="session", autouse=True)
def _with_a_scratch_cache(tmp_path_factory):
    os.environ["CAPSULATE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(autouse=True)
def data_home(tmp_path, monkeypatch):
    """An empty home for named datasets, whose real addresses no test can reach."""
    for name, dataset in NAMED.items():
        downloads = tuple(replace(download, url=f"unused://{download.name}") for download in dataset.downloads)
        monkeypatch.setitem(NAMED, name, replace(dataset, downloads=downloads))
    monkeypatch.setenv("CAPSULATE_DATA", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes, with a train and a test folder. No test may change it."""
    return write_photos(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def trained(photos, tmp_path_factory):
    """A finished run on `photos`. No test may change it."""
    return capsulate.train(photos, out=tmp_path_factory.mktemp("runs") / "run", report=False, **QUICK | {"epochs": 8})


@pytest.fixture
def mnist(data_home):
    """Each digit is a square whose grey tells its class, and whose size its split."""
    (folder := data_home / "mnist").mkdir(parents=True)
    for stem, count, side in ("train", 120, 12), ("t10k", 20, 10):
        labels, images = np.arange(count, dtype=np.uint8) % 10, np.zeros((count, 28, 28), np.uint8)
        images[:, 8 : 8 + side, 8 : 8 + side] = 100 + 10 * labels[:, None, None]
        (folder / f"{stem}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 0x803, count, 28, 28) + images.tobytes())
        (folder / f"{stem}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 0x801, count) + labels.tobytes())


@pytest.fixture
def scratch_registries():
    """Models and rules that the test registers are forgotten afterwards."""
    before = [(registry, dict(registry)) for registry in (MODELS, RECIPES, VARIANTS, MODEL_OPTIONS)]
    yield
    for registry, content in before:
        registry.clear()
        registry.update(content)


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
