import ml_dtypes
import numpy as np
import pytest

from tffs import checkpoint, errors

torch = pytest.importorskip("torch")

DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
DTYPES += "complex64 complex128 float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e5m2fnuz"


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_saves_and_fills_in_place(ram_url, name):
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    values = {"w": tensor, "transposed": tensor.T, "scalar": tensor[0, 1], "empty": tensor[:0]}
    reader = checkpoint.load_checkpoint(checkpoint.save(f"{ram_url}/m", values))
    for key, value in values.items():
        assert reader.info(key).dtype.name == name
        assert np.asarray(reader.get_tensor(key)).tolist() == value.tolist()
    out = torch.zeros(3, 2, dtype=tensor.dtype)
    reader.read_into("w", out.T)
    assert out.T.tolist() == tensor.tolist()


def test_tensorflow_reads_a_bfloat16_parameter(tf, tmp_path):
    weight = torch.nn.Parameter(torch.randn(300, 200, dtype=torch.bfloat16))
    conjugate = torch.tensor([1 + 2j]).conj()
    values = {"w": weight, "computed": weight * 2, "conjugate": conjugate, "imag": conjugate.imag}
    reader = tf.train.load_checkpoint(checkpoint.save(tmp_path / "m", values))
    assert reader.get_tensor("w").dtype == ml_dtypes.bfloat16
    assert {name: reader.get_tensor(name).tolist() for name in values} == {
        name: value.tolist() for name, value in values.items()
    }


def test_filling_a_parameter_is_seen_by_autograd(ram_url):
    reader = checkpoint.load_checkpoint(checkpoint.save(f"{ram_url}/m", {"w": np.ones(2, "f")}))
    weight = torch.nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))
    loss = (weight * weight).sum()
    reader.read_into("w", weight, cast=True)
    assert weight.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_has_no_plain_memory_is_refused(ram_url):
    reader = checkpoint.load_checkpoint(checkpoint.save(f"{ram_url}/m", {"w": np.ones(2, "c8")}))
    dense = torch.ones(2, dtype=torch.complex64)
    for value in (dense.to("meta"), dense.to_sparse(), torch.ones(2, dtype=torch.float8_e8m0fnu)):
        with pytest.raises(errors.InvalidArgumentError, match="'w'"):
            checkpoint.save(f"{ram_url}/other", {"w": value})
    for out in (dense.to("meta"), dense.to_sparse(), dense.conj(), dense[:1].expand(2)):
        with pytest.raises(errors.InvalidArgumentError, match="`out`"):
            reader.read_into("w", out)


def test_an_optimizer_steps_on_a_mapped_weight(tmp_path):
    manager = checkpoint.CheckpointManager(tmp_path)
    manager.save(1, {"w": np.ones(1 << 20, np.float32)})
    weight = torch.nn.Parameter(torch.from_numpy(manager.restore(mmap=True)["w"]))
    with open("/proc/self/maps") as maps:
        assert f"{tmp_path}/ckpt-1.data" in maps.read()
    weight.sum().backward()
    torch.optim.SGD([weight], lr=1).step()
    assert not weight.any() and manager.restore()["w"].all()


@pytest.mark.parametrize("second, expected", [(None, [8, 8]), (2.0, [8, 2])])
def test_groups_go_on_sharing_a_learning_rate(ram_url, second, expected):
    def new_optimizer(rate):
        groups = [{"params": [torch.ones(1, requires_grad=True)]} for _ in range(2)]
        return torch.optim.Adam(groups, lr=torch.tensor(rate))

    saved, fresh = new_optimizer(0.5), new_optimizer(1.0)
    if second:
        saved.param_groups[1]["lr"] = torch.tensor(second)
    checkpoint.load_tree(checkpoint.save(f"{ram_url}/m", {"o": saved}), into={"o": fresh})
    assert fresh.param_groups[0]["lr"] == 0.5
    fresh.param_groups[0]["lr"].fill_(8)
    assert [group["lr"] for group in fresh.param_groups] == expected
