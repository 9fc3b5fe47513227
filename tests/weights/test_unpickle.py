"""Files open as data, or give a message that names them."""

import argparse
import os
import pickle
import random
import struct
import sys
import types
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmengine.logging import HistoryBuffer
from safetensors.torch import save_file

from swin_mm import UserError
from swin_mm.weights import dataset_meta, read_checkpoint, unpickle

WEIGHTS = {"weight": torch.arange(6.0).reshape(2, 3)}
formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])


class Call:
    """Pickles as a call."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def save(contents, path, zipped=True):
    torch.save(contents, path, _use_new_zipfile_serialization=zipped)
    return path


def mmengine_checkpoint():
    scalars = {"loss": HistoryBuffer([0.5, 0.25], [1, 2]), "empty": HistoryBuffer()}
    meta = {"seed": np.int64(7), "options": ConfigDict(a=dict(b=(1, 2))), "root": Path("/a/b")}
    return {"state_dict": WEIGHTS, "meta": meta, "message_hub": {"log_scalars": scalars}}


@formats
def test_mmengines_objects_keep_their_values(zipped, tmp_path):
    read = read_checkpoint(save(mmengine_checkpoint(), tmp_path / "w.pth", zipped))
    assert read["meta"] == {"seed": 7, "options": {"a": {"b": (1, 2)}}, "root": "/a/b"}
    assert read["message_hub"]["log_scalars"]["loss"].mean() == 0.75 / 3
    torch.testing.assert_close(read["state_dict"], WEIGHTS)
    with pytest.raises(pickle.UnpicklingError):  # nothing stays allowed afterwards
        torch.load(tmp_path / "w.pth", weights_only=True)


def test_mmdet_2_under_numpy_1(tmp_path):
    palette = np.asfortranarray(np.array([[1, 2, 3], [4, 5, 300]], ">i4"))
    meta = {
        "CLASSES": np.array(["cat", "dög"]),
        "PALETTE": palette,
        "hook_msgs": {"best_score": np.float64(0.5)},
    }
    path = save({"state_dict": WEIGHTS, "meta": meta, "amp": {}}, tmp_path / "w.pth", zipped=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    read = read_checkpoint(path)
    assert dataset_meta(read) == {"classes": ["cat", "dög"], "palette": [[1, 2, 3], [4, 5, 300]]}
    assert read["meta"]["hook_msgs"] == {"best_score": 0.5} and "amp" in read


def test_paths_of_other_pythons_and_systems_become_text(tmp_path):
    paths = [Path("/a/b"), PureWindowsPath("C:/data/x")]
    path = save({"model": WEIGHTS, "args": paths}, tmp_path / "w.pth", zipped=False)
    for module in (b"cpathlib\n", b"cpathlib._local\n"):
        path.write_bytes(path.read_bytes().replace(b"cpathlib\n", module))
        assert module in path.read_bytes()
        assert read_checkpoint(path)["args"] == ["/a/b", "C:\\data\\x"]


def test_a_pre_zip_file_gives_every_kind_of_tensor(tmp_path):
    whole = torch.randn(4, 6)
    kinds = torch.half, torch.bfloat16, torch.double, torch.long, torch.uint8, torch.bool
    weights = {str(kind): (whole * 9).abs().to(kind) for kind in kinds} | {
        "whole": torch.nn.Parameter(whole),
        "view": whole[1:, ::2].T,
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
    }
    read = read_checkpoint(save(weights, tmp_path / "w.pth", zipped=False))["state_dict"]
    torch.testing.assert_close(read, weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"QK\x00", b"QK\x01"),  # the tensor's offset
        (b"K\x02K\x03\x86", b"K\x03K\x03\x86"),  # its size
        (b"K\x03K\x01\x86", b"K\x04K\x01\x86"),  # its strides
        (b"K\x06N", b"J\xff\xff\xff\x7fN"),  # the storage's size, in the pickle
        (b"K\x06N", b"J\xff\xff\xff\xffN"),
        (b"K\x06N", b"K\x06K\x01"),  # a view of a storage
        (struct.pack("<q", 6), struct.pack("<q", 5)),  # its size before its data
        (struct.pack("<f", 5), b""),  # its last value
    ],
)
def test_a_pre_zip_file_cannot_reach_past_its_data(old, new, tmp_path):
    path = save(WEIGHTS, tmp_path / "w.pth", zipped=False)
    assert path.read_bytes().count(old) == 1
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(UserError, match="cut short, damaged"):
        read_checkpoint(path)


def test_the_authors_yacs_config(tmp_path, monkeypatch):
    node = type("CfgNode", (dict,), {"__module__": "yacs.config"})
    config = node(MODEL=node(NAME="swin"))
    vars(config).update(__immutable__=True, __deprecated_keys__=set())
    with monkeypatch.context() as patch:
        for name in ("yacs", "yacs.config"):
            patch.setitem(sys.modules, name, types.SimpleNamespace(CfgNode=node))
        contents = {"model": WEIGHTS, "config": config, "args": argparse.Namespace(lr=1)}
        save(contents, tmp_path / "w.pth")
    read = read_checkpoint(tmp_path / "w.pth")
    assert read["config"] == {"MODEL": {"NAME": "swin"}}
    torch.testing.assert_close(read["state_dict"], WEIGHTS)


@formats
@pytest.mark.parametrize("function", [os.mkdir, eval, Path.mkdir], ids=["mkdir", "eval", "getattr"])
def test_a_named_function_is_not_called(function, zipped, tmp_path):
    marker = tmp_path / "ran"
    argument = f"__import__('os').mkdir({str(marker)!r})" if function is eval else marker
    path = save({"model": WEIGHTS, "x": Call(function, (argument,))}, tmp_path / "w.pth", zipped)
    with pytest.raises(UserError, match=r"w\.pth holds a Python object"):
        read_checkpoint(path)
    assert not marker.exists()


def test_getattr_and_history_buffers_are_inert(tmp_path):
    buffer = HistoryBuffer([1.0], [1])
    state = vars(buffer) | {"statistics_methods": {"mean": complex}}
    contents = {
        "model": WEIGHTS,
        "reached": Call(getattr, (HistoryBuffer, "__init__")),
        "buffer": Call(HistoryBuffer, (), state),
    }
    read = read_checkpoint(save(contents, tmp_path / "w.pth"))
    assert read["reached"] is None
    assert read["buffer"].statistics("mean") == 1


def unfolding_lists():
    lists = [0]
    for _ in range(60):
        lists = [lists, lists]
    return lists


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.touch(), "is not a checkpoint: it is empty"),
        (lambda path: path.write_text("<html>Sign in</html>"), "is not a checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps(WEIGHTS)), "is not a checkpoint"),
        (lambda path: path.write_bytes(save(WEIGHTS, path).read_bytes()[:-99]), "is cut short"),
        (lambda path: save([1, 2], path), "holds no model weights"),
        (lambda path: save({"state_dict": {}}, path), "holds no model weights"),
        (lambda path: save(torch.nn.Linear(1, 1), path), "holds a Python object"),
        (lambda path: torch.save(WEIGHTS, path, pickle_protocol=4), "was saved with pickle_prot"),
        (lambda path: save(unfolding_lists(), path), "is cut short, damaged"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: None, "does not exist"),
    ],
)
def test_a_wrong_file_is_named(write, message, tmp_path, monkeypatch):
    monkeypatch.setattr(unpickle, "MAX_VALUES", 10_000)
    write(tmp_path / "w.pth")
    with pytest.raises(UserError, match=f"w.pth {message}"):
        read_checkpoint(tmp_path / "w.pth")


def test_content_decides_the_format_not_the_name(tmp_path):
    save_file(WEIGHTS, tmp_path / "w.pth")
    save(WEIGHTS, tmp_path / "w.safetensors")
    for name in ("w.pth", "w.safetensors"):
        torch.testing.assert_close(read_checkpoint(tmp_path / name)["state_dict"], WEIGHTS)


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        piece = chance.choice([b"", chance.randbytes(1), data[other : other + 8]])
        data[at : at + chance.choice([1, 1, len(piece)])] = piece
    return bytes(data)


@pytest.mark.parametrize("rounds", [600, pytest.param(30_000, marks=pytest.mark.slow)])
def test_fuzzed_files_give_a_result_or_a_message(rounds, tmp_path):
    chance, path = random.Random(rounds), tmp_path / "w.pth"
    contents = mmengine_checkpoint()
    contents["meta"] |= {"CLASSES": ("a", "b"), "swin_mm": {"format": 1, "config": {}}}
    save_file(WEIGHTS, path)
    files = [path.read_bytes(), *(save(contents, path, z).read_bytes() for z in (False, True))]
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    refused = 0
    for _ in range(rounds):
        if chance.random() < 0.5:
            path.write_bytes(mutate(chance.choice(files), chance))
        else:  # a sound archive around a damaged pickle
            with zipfile.ZipFile(path, "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, mutate(data, chance) if name.endswith("pkl") else data)
        try:
            read = read_checkpoint(path)
            dataset_meta(read)
            for tensor in read["state_dict"].values():
                assert tensor.untyped_storage().nbytes() <= path.stat().st_size
        except UserError as error:
            assert str(path) in str(error)
            refused += 1
    assert 0 < refused < rounds


def test_one_flipped_bit_is_refused(tmp_path):
    torch.save({"weight": torch.full((99,), 1.5)}, path := tmp_path / "a.pth")
    data = bytearray(path.read_bytes())
    data[data.index(struct.pack("<f", 1.5) * 99) + 3] ^= 0x40
    path.write_bytes(data)
    with pytest.raises(UserError, match="damaged"):
        read_checkpoint(path)


def test_a_file_saved_without_sums_opens(tmp_path, request):
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.save({"weight": torch.ones(9)}, tmp_path / "a.pth")
    assert read_checkpoint(tmp_path / "a.pth")["state_dict"]["weight"].sum() == 9
