"""Downloads, from a server on loopback."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch

from swin_mm import UserError, catalog, train
from swin_mm.cli import main
from swin_mm.registry import MODELS
from swin_mm.weights import dataset_meta, download, read_checkpoint


def checkpoint(value):
    contents = {"state_dict": {"w": torch.tensor(value)}, "meta": {"CLASSES": ("cat", "dog")}}
    torch.save(contents, buffer := io.BytesIO())
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path not in self.server.files:
            return self.send_error(404)
        data = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(data) + 100 * ("short" in self.path)))
        self.end_headers()
        self.wfile.write(data)

    def do_HEAD(self):
        """The Hugging Face hub's answer for a repository that is named after an error."""
        code = self.path.split("/")[2]
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_one_download_serves_every_reader(server, capsys):
    name = f"/model_20210902_120937-{hashlib.sha256(data := checkpoint(1.0)).hexdigest()[:8]}.pth"
    server.files[name] = data
    with ThreadPoolExecutor(4) as pool:
        reads = list(pool.map(read_checkpoint, [server.url + name] * 8))
    assert [read["state_dict"]["w"] for read in reads] == [1] * 8
    assert dataset_meta(reads[0]) == {"classes": ("cat", "dog")}
    assert server.asked == [name]
    assert "100%" in capsys.readouterr().err


def test_files_of_one_name_are_kept_apart(server):
    server.files = {f"/{i}/run-20240131.pth": checkpoint(i) for i in range(2)}
    assert [read_checkpoint(server.url + name)["state_dict"]["w"] for name in server.files] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("/absent.pth", None, "404"),
        ("/short.pth", checkpoint(1.0), "connection closed"),
        ("/model-0123abcd.pth", checkpoint(1.0), "checksum"),
        ("/portal.pth", b"<html>Sign in</html>", "web page"),
    ],
    ids=["absent", "short", "checksum", "page"],
)
def test_a_failure_leaves_nothing_and_says_where_the_file_goes(
    name, data, reason, server, tmp_path
):
    server.files = {name: data} if data else {}
    url = server.url + name
    with pytest.raises(UserError, match=f"{re.escape(url)}.*{reason}") as caught:
        read_checkpoint(url)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"] == []
    Path(str(caught.value).partition("save it as ")[2]).write_bytes(checkpoint(2.0))
    assert read_checkpoint(url)["state_dict"]["w"] == 2


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """Records what would have been asked of the network."""
    asked = []

    def refuse(address, *args, **kwargs):
        asked.append(address)
        raise OSError("no network")

    monkeypatch.setattr(download, "urlopen", refuse)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return asked


def test_google_drive_says_what_to_do(offline):
    with pytest.raises(UserError, match=r"(?s)folders/abc.*--weights FILE.*--weights none"):
        read_checkpoint("https://drive.google.com/drive/folders/abc")
    assert offline == []


def test_a_cached_hub_file_needs_no_network(offline, tmp_path):
    with pytest.raises(UserError, match=r"(?s)no network.*huggingface.co/owner/name.v1 by hand"):
        read_checkpoint("owner/name.v1")
    repository, commit = tmp_path / "models--owner--name.v1", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "pytorch_model.bin").write_bytes(checkpoint(3.0))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    for name in (
        "owner/name.v1",
        "hf://owner/name.v1",
        "hf://owner/name.v1@main/pytorch_model.bin",
    ):
        assert read_checkpoint(name)["state_dict"]["w"] == 3
    assert offline == ["owner/name.v1"]


def test_the_hub_s_refusals_name_their_cause(server, tmp_path):
    """In a process of its own: the hub's client reads its settings on import."""
    code = """
import huggingface_hub, swin_mm.weights
for name in "RepoNotFound", "GatedRepo", "RevisionNotFound@v2", "offline":
    huggingface_hub.constants.HF_HUB_OFFLINE = name == "offline"
    try:
        swin_mm.weights.read_checkpoint(f"hf://owner/{name}")
    except swin_mm.UserError as error:
        print(str(error).splitlines()[0])
"""
    settings = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    lines = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings)
    causes = b"no such repository", b"it is gated", b"no revision v2", b"HF_HUB_OFFLINE is set"
    assert all(cause in line for cause, line in zip(causes, lines.splitlines(), strict=True))


@pytest.mark.parametrize("source", ["private/best.pth", "runs/typo", Path("private/run")])
def test_a_mistyped_path_is_not_sent_to_the_hub(source, offline):
    Path("runs").mkdir()
    with pytest.raises(UserError, match="does not exist"):
        read_checkpoint(source)
    assert offline == []


def test_a_models_name_fetches_its_published_weights_once(
    server, tiny_file, tiny_config, shapes, tmp_path, monkeypatch
):
    model = MODELS.parent.build(dict(tiny_config("mask-rcnn_swin-t").model, _scope_="mmdet"))
    contents = {"state_dict": model.state_dict(), "meta": {"CLASSES": ("cat", "dog", "hen")}}
    torch.save(contents, buffer := io.BytesIO())
    server.files["/tiny.pth"] = buffer.getvalue()
    entry = catalog.Model(tiny_file("mask-rcnn_swin-t"), 0, weights=f"{server.url}/tiny.pth")
    monkeypatch.setitem(catalog.MODELS, "mask-rcnn_swin-t", entry)

    main(["predict", "mask-rcnn_swin-t", str(shapes / "test"), "--out", str(tmp_path / "out")])
    names = {
        e["category_name"] for e in json.loads((tmp_path / "out/predictions.json").read_text())
    }
    assert names
    assert names <= {"cat", "dog", "hen"}

    frozen = {"optim_wrapper.optimizer.lr": 0.0}
    run = train(
        "mask-rcnn_swin-t",
        shapes,
        weights="published",
        epochs=1,
        size=64,
        cfg_options=frozen,
        work_dir=tmp_path / "run",
    )
    key = "roi_head.bbox_head.shared_fcs.0.weight"
    assert read_checkpoint(run.checkpoint)["state_dict"][key].equal(contents["state_dict"][key])
    assert server.asked == ["/tiny.pth"]
