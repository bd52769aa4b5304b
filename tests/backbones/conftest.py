"""Tiny backbones, and a hub on loopback that serves them."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from toys import write_photos

import capsulate

TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 40}


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    """Folders as save_pretrained writes them. No test may change one."""
    import transformers as t

    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("backbones")
    networks = {
        "dinov2": t.Dinov2Model(t.Dinov2Config(**TRANSFORMER)),
        "vit": t.ViTForImageClassification(t.ViTConfig(**TRANSFORMER, intermediate_size=16, hidden_dropout_prob=0.5)),
        "resnet": t.ResNetForImageClassification(t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
        "swin": t.SwinModel(t.SwinConfig(image_size=40, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=5)),
        "bert": t.BertModel(t.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)),
    }
    for name, network in networks.items():
        network.save_pretrained(root / name, max_shard_size="8KB" if name == "vit" else "1GB")
        rules = '{"image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.3, 0.1], "size": {"shortest_edge": 40}}'
        (root / name / "preprocessor_config.json").write_text(rules)
    return root


@pytest.fixture(autouse=True)
def hub(backbones, tmp_path, monkeypatch):
    """It has the tiny DINOv2 under the default's name. `requests` lists the paths that were asked for."""
    from huggingface_hub import constants, hf_api

    def listing(path):
        if not path.startswith("/api/models/facebook/dinov2-small"):
            return b""
        files = [
            {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "b" * 40}
            for file in (backbones / "dinov2").iterdir()
        ]
        return json.dumps(files if "/tree/" in path else {"id": "facebook/dinov2-small", "sha": "a" * 40}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.path)
            known = self.path.startswith("/facebook/dinov2-small/")
            file = backbones / "dinov2" / self.path.rpartition("/")[2]
            content = file.read_bytes() if known and file.is_file() else listing(self.path)
            self.send_response(200 if content else 404)
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.requests, address = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("CAPSULATE_FEATURES", raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def large_photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("data") / "large", side=100)


@pytest.fixture(scope="session")
def on_backbone(backbones, photos, tmp_path_factory):
    """A finished run whose backbone's folder is gone. No test may change it."""
    root = tmp_path_factory.mktemp("runs")
    folder = shutil.copytree(backbones / "dinov2", root / "backbone")
    run = capsulate.train(photos, backbone=folder, out=root / "run", epochs=4, report=False)
    shutil.rmtree(folder)
    return run


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch that passes through a backbone."""
    from capsulate.models.backbone import Backbone

    sizes, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda self, images: sizes.append(len(images)) or forward(self, images))
    return sizes
