"""`torch.save` files, against PyTorch's own loader."""

import argparse
import collections
import json
import lzma
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.formats import FormatSuite
from tests.support.pytorch import as_arrays, as_tensors, every_dtype, torch
from tests.support.tools import assert_identical, flip_byte, run
from tffs import checkpoint, errors
from tffs.checkpoint import Placeholder

LAYOUTS = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def save(value, path, is_zip=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=is_zip, **options)
    return path


def repack(path, change=lambda name, content: content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: change(name, old.read(name)) for name in sorted(old.namelist())}
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as new:
        for name, content in members.items():
            new.writestr(name, content)
    return path


class TestTorch(FormatSuite):
    name = "torch"
    reads_parts = False

    def write(self, folder, tensors):
        return save(as_tensors(tensors), folder / "m.ckpt")


class TestLegacyTorch(FormatSuite):
    name = "torch"
    has_checksums = can_map = False

    def write(self, folder, tensors):
        return save(as_tensors(tensors), folder / "m.pt", is_zip=False)


class TestDeflatedTorch(TestTorch):
    can_map = reads_parts = False
    test_a_part_costs_less_than_its_tensor = None  # Only a member over 4 MiB is kept unpacked.

    def write(self, folder, tensors):
        return repack(super().write(folder, tensors), method=zipfile.ZIP_DEFLATED)


class TestShardedTorch(TestTorch):
    test_any_flip_or_cut_gives_the_tensors_or_an_error = None  # Both parsers have had it.

    def write(self, folder, tensors):
        files = {name: f"m-0000{n % 2 + 1}-of-00002.bin" for n, name in enumerate(tensors)}
        for file in set(files.values()):
            save(as_tensors({n: tensors[n] for n in files if files[n] == file}), folder / file)
        index = folder / "m.bin.index.json"
        index.write_text(json.dumps({"weight_map": files}))
        return index


@LAYOUTS
@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_every_dtype(tmp_path, is_zip, protocol):
    tensors = every_dtype()
    path = save(tensors, tmp_path / "m.pt", is_zip, pickle_protocol=protocol)
    assert_identical(checkpoint.load(path), as_arrays(tensors))


def test_a_dtype_that_numpy_lacks_is_listed_and_verified(tmp_path):
    kinds = "complex32", "float4_e2m1fn_x2", "bits16"
    tensors = {k: torch.ones(8, dtype=torch.uint8).view(getattr(torch, k)) for k in kinds}
    tensors["bits16"] = tensors["bits16"].view(2, 2)[:0]
    with checkpoint.load_checkpoint(save(tensors, tmp_path / "m.pt")) as reader:
        assert {i.name: i.dtype.name for i in reader.infos()} == {kind: kind for kind in kinds}
        assert reader.find_faults() == []
        with pytest.raises(errors.UnimplementedError, match="complex32"):
            reader.get_tensor("complex32")


@LAYOUTS
@pytest.mark.parametrize("rows", [6, 900])
def test_views_of_shared_storages(tmp_path, is_zip, rows):
    base, waves = torch.randn(rows, 700), torch.randn(rows, 50, dtype=torch.complex64)
    views = {
        **{"base": base, "tied": base, "turned": base.T, "rows": base[2:5], "column": base[:, 7]},
        **{"stepped": base[1::2, 3::5], "one": base[3, 3], "none": base[4:4], "tail": base[-1]},
        **{"spread": base[1].expand(3, 2, 700), "windows": base[0].unfold(0, 9, 2)},
        **{"conjugate": waves.conj(), "negated": torch._neg_view(base)[1:]},
        "parameter": torch.nn.Parameter(base.view(rows, 7, 100).permute(1, 2, 0)),
    }
    path, expected = save(views, tmp_path / "m.pt", is_zip), as_arrays(views)
    assert_identical(checkpoint.load(path), expected)
    assert_identical(checkpoint.load(path, mmap=True), expected)
    assert_identical(checkpoint.load(checkpoint.convert(path, tmp_path / "out").path), expected)
    assert checkpoint.verify(path) == []
    with checkpoint.load_checkpoint(path) as reader:
        for name in expected.keys() - {"one"}:
            assert np.array_equal(reader.get_slice(name)[..., 1::3], expected[name][..., 1::3])


def test_a_view_is_verified_with_all_of_its_storage(tmp_path, reads):
    flat = torch.randn(1 << 20)
    path = save(dict(enumerate(flat.chunk(32))), tmp_path / "m.pt")
    assert checkpoint.verify(f"counted://{path}") == [] and sum(reads) < 1.1 * flat.nbytes
    flip_byte(path, 3 << 20)
    assert checkpoint.verify(path)
    with pytest.raises(errors.DataLossError, match="checksum"):
        checkpoint.load(path, "0")


def test_a_file_saved_without_checksums(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        path = save(tensors := every_dtype(), tmp_path / "m.pt")
    assert_identical(checkpoint.load(path), as_arrays(tensors))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_from_a_big_endian_machine(tmp_path, method):
    def swap(name, content):
        if "/data/" in name:
            return np.frombuffer(content, "u4").byteswap().tobytes()
        return b"big" if name.endswith("/byteorder") else content

    tensors = {"w": torch.randn(4, 5).T, "c": torch.randn(3, dtype=torch.complex64)}
    path = repack(save(tensors, tmp_path / "m.pt"), swap, method)
    assert_identical(checkpoint.load(path), as_arrays(tensors))


@LAYOUTS
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_tree_keeps_its_nesting_and_plain_values(tmp_path, is_zip, protocol):
    plain = {
        "epoch": 3,
        "loss": np.float32(0.5),
        "betas": (0.9, None),
        "tags": {"é"},
        "raw": b"\xff",
    }
    plain |= {"big": 1 << 70, "z": 1j, "by_id": {1: [], (2, 3): {}}, "best": float("inf")}
    weights, grid = torch.randn(3), np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    value = {"net": collections.OrderedDict({"a.w": weights}), "more": [(grid, 7)], **plain}
    path = save(value, tmp_path / "m.pt", is_zip, pickle_protocol=protocol)
    tree = checkpoint.load_tree(path)
    assert np.array_equal(tree.pop("net")["a.w"], weights)
    [(array, seven)] = tree.pop("more")
    assert np.array_equal(array, grid) and seven == 7 and tree == plain
    found = checkpoint.describe(checkpoint.convert(path, tmp_path / "m.safetensors").path)
    assert [info.name for info in found.tensors] == ["more/0/0", "net/a.w"]
    assert found.metadata["epoch"] == 3 and found.metadata["more/0/1"] == 7


def test_paths_that_are_spelled_alike_get_different_names(tmp_path):
    value = {"a/b": torch.zeros(1), "a": {"b": torch.ones(1)}}
    assert checkpoint.load(save(value, tmp_path / "m.pt")) == {"a/b": [0], "a/b#2": [1]}
    assert checkpoint.load(save(torch.ones(1), tmp_path / "m.pt")) == {"value": [1]}


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@LAYOUTS
def test_other_objects_are_placeholders_and_nothing_is_called(tmp_path, is_zip):
    options = argparse.Namespace(rate=0.1, mean=torch.ones(1))
    options.itself = options
    value = {"options": options, "call": MakesAFolder(folder := str(tmp_path / "made"))}
    path = save(value, tmp_path / "m.pt", is_zip)
    contents = {"rate": 0.1, "mean": [1], "itself": Placeholder("argparse.Namespace")}
    assert checkpoint.load_tree(path) == {
        "options": Placeholder("argparse.Namespace", contents),
        "call": Placeholder("posix.mkdir", {"args": (folder,)}),
    }
    assert checkpoint.describe(path).metadata["placeholders"] == [
        "argparse.Namespace",
        "posix.mkdir",
    ]
    assert not os.path.exists(folder)


def test_nothing_is_imported(tmp_path):
    path = save({"f": json.loads}, tmp_path / "m.pt")
    repack(path, lambda name, content: content.replace(b"json\n", b"this\n"))
    assert checkpoint.load_tree(path) == {"f": Placeholder("this.loads")}
    assert "this" not in sys.modules


@LAYOUTS
def test_a_pickled_module_has_the_names_of_its_state_dict(tmp_path, is_zip):
    shared = torch.nn.Linear(3, 3)
    model = torch.nn.Sequential(shared, torch.nn.Sequential(torch.nn.BatchNorm1d(3), shared))
    path = save(model, tmp_path / "m.pt", is_zip)
    assert_identical(checkpoint.load(path), as_arrays(model.state_dict()))


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_sparse_tensors_give_their_parts(tmp_path):
    dense = torch.randn(2, 3)
    scales, zeros = torch.tensor([0.1, 0.2]), torch.tensor([1, 2])
    value = {
        "whole": torch.quantize_per_tensor(dense, 0.1, 3, torch.qint8),
        "rows": torch.quantize_per_channel(dense, scales, zeros, 0, torch.quint8),
        "sparse": dense.to_sparse(),
    }
    tree = checkpoint.load_tree(save(value, tmp_path / "m.pt"))
    for name in "whole", "rows":
        parts = tree[name]
        real = (parts["quantized"].T - parts["quantized_zero_point"]) * parts["quantized_scale"]
        assert np.allclose(real.T, value[name].dequantize())
    assert np.array_equal(tree["sparse"]["sparse_indices"], value["sparse"].indices())
    assert np.array_equal(tree["sparse"]["sparse_values"], value["sparse"].values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["sparse", "quantized"])
def test_parts_that_have_no_mean_are_not_averaged(tmp_path, kind):
    def stored(dense):
        is_sparse = kind == "sparse"
        return (
            dense.to_sparse() if is_sparse else torch.quantize_per_tensor(dense, 1, 0, torch.qint8)
        )

    paths = [save({"w": stored(row)}, tmp_path / f"{n}.pt") for n, row in enumerate(torch.eye(2))]
    with pytest.raises(errors.InvalidArgumentError, match=kind):
        checkpoint.average(paths, tmp_path / "mean")


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_module_has_the_names_of_its_state_dict(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3))
    torch.jit.save(torch.jit.script(model), tmp_path / "m.pt")
    assert_identical(checkpoint.load(tmp_path / "m.pt"), as_arrays(model.state_dict()))


def _trained(seed, optimizer_class=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = optimizer_class(model.parameters())
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "opt": optimizer.state_dict(), "epoch": seed}


@pytest.mark.parametrize("kind", ["AdamW", "Adagrad", "RMSprop", "Rprop", "ASGD", "Adafactor"])
def test_the_optimizer_can_be_stripped(tmp_path, kind):
    path = save(state := _trained(0, getattr(torch.optim, kind)), tmp_path / "m.pt")
    checkpoint.edit(path, tmp_path / "out", strip_optimizer=True, rename={"^model/": ""})
    assert_identical(checkpoint.load(tmp_path / "out"), as_arrays(state["model"]))


def test_average_and_diff(tmp_path):
    states = [_trained(1), _trained(2)]
    paths = [save(state, tmp_path / f"epoch={state['epoch']}.ckpt") for state in states]
    mean = checkpoint.load(checkpoint.average(paths, tmp_path / "mean.safetensors").path)
    first, second = (state["model"]["0.weight"] for state in states)
    assert np.allclose(mean["model/0.weight"], (first + second) / 2)
    changed = {difference.name for difference in checkpoint.diff(*paths).differences}
    assert "model/0.weight" in changed and "model/1.num_batches_tracked" not in changed
    assert [Path(prefix) for prefix, _ in checkpoint.verify_each(tmp_path)][:2] == paths


def test_a_listing_reads_under_two_percent(tmp_path, reads):
    path = save({f"layer.{n}": torch.zeros(1 << 14) for n in range(300)}, tmp_path / "m.pt")
    assert len(checkpoint.describe(f"counted://{path}").tensors) == 300
    assert sum(reads) < 0.02 * path.stat().st_size and len(reads) < 10


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    save({"w": torch.ones(1)}, tmp_path / "other.bin")
    (folder := tmp_path / "model").mkdir()
    (folder / "pytorch_model.bin.index.json").write_text('{"weight_map": {"w": "../other.bin"}}')
    with pytest.raises(errors.DataLossError, match="outside its folder"):
        checkpoint.load(folder)


def test_a_template_is_filled_beside_objects_of_any_kind(tmp_path):
    state = _trained(1) | {
        "args": argparse.Namespace(mean=torch.ones(1)),
        "odd": {1: {2}, "a": b""},
    }
    path = save(state, tmp_path / "m.pt")
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=9)
    checkpoint.load_tree(path, into={"model": model, "opt": optimizer}, partial=True)
    restored = {"model": model.state_dict(), "opt": optimizer.state_dict()}
    assert_identical(as_arrays(restored), as_arrays({key: state[key] for key in restored}))
    assert restored["opt"]["param_groups"] == state["opt"]["param_groups"]
    tree = checkpoint.load_tree(path, framework="torch")
    assert torch.equal(tree["model"]["0.bias"], state["model"]["0.bias"])
    assert isinstance(tree["args"].contents["mean"], torch.Tensor)


def test_inspect_cuts_long_values_and_names_every_placeholder(tmp_path):
    state = {"w": torch.ones(1), "history": list(range(999)), "args": argparse.Namespace()}
    lines = run("inspect", save(state, tmp_path / "m.pt")).stdout
    assert 'placeholders: ["argparse.Namespace"]' in lines and "history: [0, 1," in lines
    assert max(map(len, lines.splitlines()[1:])) == 80


def test_diff_compares_plain_values(tmp_path):
    state = {"w": torch.ones(2), "epoch": 3, "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}
    a = save(state | {"note": None}, tmp_path / "a.pt")
    b = save(
        state | {"epoch": 4, "groups": [{"lr": 0.11, "betas": (0.9, 0.99)}]}, tmp_path / "b.pt"
    )

    def found(**options):
        return {one.name: one.describe() for one in checkpoint.diff(a, b, **options).differences}

    assert found() == {"epoch": "3 -> 4", "groups/0/lr": "0.1 -> 0.11", "note": "null -> absent"}
    assert list(found(exclude="note", rtol=0.5)) == ["epoch"]
    assert not found(select="^w$")


def test_a_lightning_run_averages_though_its_list_of_scores_grows(tmp_path):
    for n in 1, 2:
        scores = {f"/run/epoch={at}.ckpt": torch.tensor(0.5) for at in range(n)}
        callbacks = {"ModelCheckpoint{'monitor': 'loss'}": {"best_k_models": scores}}
        state = {"state_dict": {"w": torch.full([2], float(n))}, "callbacks": callbacks}
        save(state, tmp_path / f"epoch={n}.ckpt")
    checkpoint.average(sorted(tmp_path.glob("*.ckpt")), tmp_path / "mean")
    assert checkpoint.load(tmp_path / "mean")["state_dict/w"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    ("weight", "dtype", "scale"),
    [("qweight", torch.int32, "scales"), ("weight", torch.int8, "SCB")],
)
def test_packed_weights_that_differ_have_no_mean(tmp_path, weight, dtype, scale):
    for n in 1, 2:
        state = {f"fc.{weight}": torch.full([2, 2], n, dtype=dtype), f"fc.{scale}": torch.ones(2)}
        save(state, tmp_path / f"{n}.pt")
    with pytest.raises(errors.InvalidArgumentError, match="quantized"):
        checkpoint.average([tmp_path / "1.pt", tmp_path / "2.pt"], tmp_path / "mean")


def test_a_runs_magnitudes_leave_out_step_counters(tmp_path):
    save({"w": torch.full([4], 0.5), "step": torch.tensor(9000.0)}, tmp_path / "step=9000.ckpt")
    assert run("stats", "--run", tmp_path).stdout.splitlines()[1].split()[-2:] == ["0.5", "0.5"]


def test_another_programs_file_is_not_called_damaged(tmp_path):
    for name in "ggml-model.bin", "pytorch_model.bin":
        (tmp_path / name).write_bytes(b"lmgg" + bytes(100))
    (tmp_path / "m.pt.xz").write_bytes(lzma.compress(b"anything"))
    for name, cause in ("ggml-model.bin", "not from torch.save"), ("m.pt.xz", "unpack it"):
        with pytest.raises(errors.UnimplementedError, match=cause):
            checkpoint.load(tmp_path / name)
    with pytest.raises(errors.DataLossError):
        checkpoint.load(tmp_path / "pytorch_model.bin")


@pytest.mark.parametrize("length", [10, 100_000])
def test_each_storages_own_header_is_checked_however_far_apart(tmp_path, length):
    path = tmp_path / "m.pt"
    torch.save({name: torch.rand(length) for name in "abc"}, path)
    path.write_bytes(path.read_bytes().replace(b"m/data/1", b"m/data/7", 1))
    with pytest.raises(errors.DataLossError, match="disagrees with the list of members"):
        checkpoint.load(path)
