"""A hub that is busy, slow, closed or out of reach."""

import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from toys import planned

from capsulate import CapsulateError, create_model, train
from capsulate.models import hub as client

DEFAULT = "facebook/dinov2-small"


def trunk_of(name):
    return create_model("cnn", (3, 40, 40), 3, backbone=name).trunk


def assert_has_weights(trunk, folder):
    weights = {key.removeprefix("network."): value for key, value in trunk.state_dict().items()}
    torch.testing.assert_close(weights, safetensors.torch.load_file(folder / "model.safetensors"), rtol=0, atol=0)


def cut_off(hub):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize("status", [429, 503])
def test_any_one_request_may_fail(hub, backbones, status):
    def fetch():
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
        hub.requests.clear()
        client.read_configuration(DEFAULT)
        return client.weights_size(DEFAULT), client.fetch_weights(DEFAULT)[0].read_bytes()

    weights = (backbones / "dinov2/model.safetensors").read_bytes()
    fetch()
    for failing in range(len(hub.requests)):
        answers = iter([*[None] * failing, (status, "")])
        hub.interfere = lambda path, answers=answers: next(answers, None)
        assert fetch() == ((len(weights), False), weights)


def test_the_hub_is_awaited_as_long_as_the_variable_says(hub, backbones, monkeypatch):
    def slowly(path):
        if "/api/" in path and "/tree/" not in path:
            threading.Event().wait(0.2)

    hub.interfere = slowly
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.02)
    with pytest.raises(CapsulateError, match=r"no answer in time.*HF_HUB_ETAG_TIMEOUT.*--backbone none"):
        trunk_of(DEFAULT)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 30)
    assert client.read_configuration(DEFAULT)[0]["model_type"] == "dinov2"


@pytest.mark.parametrize(("status", "tries"), [(503, 4), (401, 1), (403, 1), (404, 1)])
def test_a_hub_that_keeps_refusing_the_default_stops_the_run(hub, large_photos, status, tries):
    hub.interfere = lambda path: (status, "")
    with pytest.raises(CapsulateError, match=rf"Cannot download.*answered {status}.*--backbone none"):
        train(large_photos)
    assert (len(hub.requests), Path("runs").exists()) == (tries, False)


@pytest.mark.parametrize("closed", ["/resolve/", "/model.safetensors"])
@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_is_called_that(hub, backbones, photos, closed, status):
    hub.publish("lab/gated", backbones / "dinov2")
    hub.interfere = lambda path: (status, "GatedRepo") if closed in path else None
    with pytest.raises(CapsulateError, match=r"is gated\. Accept its terms at http.*/lab/gated.*hf auth login"):
        train(photos, backbone="lab/gated")


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CapsulateError, match=r"HF_HUB_OFFLINE is set.*--backbone none"):
        trunk_of(DEFAULT)
    assert hub.requests == []


def test_a_cache_that_cannot_be_written_is_named(monkeypatch):
    Path("file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("file/cache").absolute()))
    with pytest.raises(CapsulateError, match="another folder in HF_HOME"):
        trunk_of(DEFAULT)


def test_the_default_stays_at_its_revision_and_other_names_follow_main(hub, backbones, photos):
    for name in DEFAULT, "lab/other":
        hub.publish(name, backbones / "resnet")
    huggingface_hub.snapshot_download(DEFAULT)  # as another program may have done
    assert_has_weights(trunk_of(DEFAULT), backbones / "dinov2")
    assert planned(photos, backbone="lab/other").model.trunk.description["network"]["model_type"] == "resnet"


def test_the_default_works_offline_from_files_that_were_cached_from_main(hub, backbones):
    for file in "config.json", "preprocessor_config.json", "model.safetensors":
        huggingface_hub.hf_hub_download(DEFAULT, file)
    cut_off(hub)
    trunk = trunk_of(DEFAULT)
    assert_has_weights(trunk, backbones / "dinov2")
    assert trunk.description["mean"] == [0.2, 0.4, 0.6]


@pytest.mark.parametrize("by_single_files", [False, True])
def test_a_cached_model_that_has_no_processor_works_offline(hub, backbones, by_single_files):
    hub.publish("lab/bare", shutil.copytree(backbones / "dinov2", Path("bare"), ignore=shutil.ignore_patterns("pre*")))
    if by_single_files:
        for file in "config.json", "model.safetensors":
            huggingface_hub.hf_hub_download("lab/bare", file)
        with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download("lab/bare", "preprocessor_config.json")
    else:
        trunk_of("lab/bare")
    cut_off(hub)
    assert trunk_of("lab/bare").description["mean"] == [0.485, 0.456, 0.406]


@pytest.mark.parametrize("is_offline_mode", [False, True])
def test_a_processor_that_was_never_cached_is_not_guessed(hub, monkeypatch, is_offline_mode):
    for file in "config.json", "model.safetensors":
        huggingface_hub.hf_hub_download(DEFAULT, file)
    cut_off(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline_mode)
    with pytest.raises(CapsulateError, match=r"cached copy has no preprocessor_config\.json"):
        trunk_of(DEFAULT)
