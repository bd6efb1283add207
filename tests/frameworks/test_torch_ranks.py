"""DTensors and DCP's functions on four gloo processes. `full_tensor` is the oracle."""

import os
import signal
import time

import numpy as np
import pytest

from tests.support import ranks
from tffs import checkpoint, errors

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.tensor import (  # noqa: E402
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.placement_types import _StridedShard  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

import tffs.torch  # noqa: E402

LINE, GRID, PAIR = [0, 1, 2, 3], [[0, 1], [2, 3]], [1, 3]
LAYOUTS = {
    "rows": (LINE, [Shard(0)]),
    "columns": (LINE, [Shard(1)]),
    "replicas": (LINE, [Replicate()]),
    "blocks": (GRID, [Shard(0), Shard(1)]),
    "rows twice": (GRID, [Shard(0), Shard(0)]),
    "hybrid": (GRID, [Replicate(), Shard(0)]),
    "fsdp over tp": (GRID, [_StridedShard(0, split_factor=2), Shard(0)]),
    "strided": (LINE, [_StridedShard(1, split_factor=2)]),
    "two of the ranks": (PAIR, [Shard(0)]),
}
SHAPES = {"even": (8, 16), "uneven": (5, 9), "one row": (1, 3), "empty": (0, 4), "big": (301, 200)}
_meshes = {}


@pytest.fixture(scope="module")
def four():
    with ranks.running(ranks.join_torch, 4) as group:
        yield group


def mesh_of(layout):
    if str(layout) not in _meshes:
        _meshes[str(layout)] = DeviceMesh("cpu", layout)
    return _meshes[str(layout)]


def numbers(shape, dtype=torch.float32):
    return torch.arange(1, 1 + np.prod(shape)).reshape(shape).to(dtype)


def spread(tensor, layout):
    mesh, placements = LAYOUTS[layout]
    return distribute_tensor(tensor.clone(), mesh_of(mesh), placements, src_data_rank=None)


def assert_holds(found, expected):
    assert found.placements == expected.placements and found.shape == expected.shape
    assert torch.equal(found.to_local().flatten(), expected.to_local().flatten())


def manager_of(folder, **options):
    return checkpoint.CheckpointManager(folder, distributed=True, **options)


def save_and_restore_every_layout(rank, folder):
    def state(layout_of, scale):
        return {
            layout: {n: spread(scale * numbers(s), layout_of(layout)) for n, s in SHAPES.items()}
            for layout in LAYOUTS
        }

    manager = manager_of(folder)
    manager.save_async(1, saved := state(lambda layout: layout, 1))
    for tensor in tree_leaves(saved):
        tensor.to_local().zero_()
    for target in ("columns", "hybrid", "fsdp over tp", "strided", "two of the ranks"):
        expected = state(lambda _, target=target: target, 1)
        into, like = (tree_map(torch.zeros_like, expected) for _ in range(2))
        manager.restore(into=into)
        made = manager.restore(like=like)
        for layout in LAYOUTS:
            for name in SHAPES:
                assert_holds(into[layout][name], expected[layout][name])
                assert_holds(made[layout][name], expected[layout][name])
                assert not like[layout][name].to_local().any()


def test_every_layout_restores_onto_others(four, tf, tmp_path):
    four.run(save_and_restore_every_layout, tmp_path)
    oracle = tf.train.load_checkpoint(str(tmp_path))
    for layout in LAYOUTS:
        for name, shape in SHAPES.items():
            found = oracle.get_tensor(f"{layout}/{name}/.ATTRIBUTES/VARIABLE_VALUE")
            np.testing.assert_array_equal(found, numbers(shape).numpy(), strict=True)
    stored = sum(path.stat().st_size for path in tmp_path.glob("*.data-*"))
    assert stored < 1.1 * len(LAYOUTS) * numbers(SHAPES["big"]).nbytes


def save_and_restore_partial(rank, folder):
    def state(scale):
        local, grid = scale * (numbers((2, 3)) + rank), mesh_of(GRID)
        return {
            operation: DTensor.from_local(local.clone(), grid, [Partial(operation), Shard(0)])
            for operation in ("sum", "avg", "max", "product")
        }

    manager = manager_of(folder)
    manager.save(1, {"terms": state(1)})
    manager.restore(into={"terms": (into := state(-7))})
    whole = checkpoint.load_tree(folder, framework="torch")["terms"]
    for name, saved in state(1).items():
        assert torch.equal(whole[name], saved.full_tensor())
        assert torch.equal(into[name].full_tensor(), saved.full_tensor())


def test_partial_tensors_are_stored_reduced(four, tmp_path):
    four.run(save_and_restore_partial, tmp_path)


def save_a_replica_alone(rank, folder, layout, saver):
    state = {"shared": 1} | ({"own": spread(numbers((4, 4)), layout)} if rank == saver else {})
    try:
        manager_of(folder).save(1, state)
    except errors.InvalidArgumentError as error:
        return str(error)
    return checkpoint.load(folder)["own"].tolist()


@pytest.mark.parametrize("layout, whole", [("replicas", 1), ("hybrid", 0), ("two of the ranks", 0)])
def test_a_dtensor_that_only_one_rank_passes_is_whole_or_refused(four, tmp_path, layout, whole):
    four.run(make_mesh, layout)
    found = [four.run(save_a_replica_alone, tmp_path / str(n), layout, n)[0] for n in range(4)]
    assert found.count(numbers((4, 4)).tolist()) == whole
    assert sum("'own'" in one for one in found) == 4 - whole
    assert len(list(tmp_path.glob("*/*.index"))) == whole


def make_mesh(rank, layout):
    mesh_of(LAYOUTS[layout][0])


def save_a_sharded_tensor(rank, folder):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{one}/cpu" for one in LINE])
    with pytest.raises(errors.InvalidArgumentError, match=r"'w'.*ShardedTensor"):
        manager_of(folder).save(1, {"w": sharded_tensor.ones(spec, 8, 2)})


def test_a_legacy_sharded_tensor_is_refused_by_name(four, tmp_path):
    four.run(save_a_sharded_tensor, tmp_path)


def save_on_two_meshes(rank, folder, differs):
    mesh = DeviceMesh("cpu", GRID, mesh_dim_names=("data", "model"))["model"]
    tensor = numbers((4, 4)) + differs * (rank // 2)
    try:
        manager_of(folder).save(1, {"w": distribute_tensor(tensor, mesh, [Shard(0)])})
    except errors.InvalidArgumentError as error:
        return str(error)


def test_copies_on_separate_meshes_are_compared_and_written_once(four, tmp_path):
    assert all("different values of 'w'" in e for e in four.run(save_on_two_meshes, tmp_path, 1))
    assert four.run(save_on_two_meshes, tmp_path, 0) == [None] * 4
    np.testing.assert_array_equal(checkpoint.load(tmp_path)["w"], numbers((4, 4)))


DTYPES = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "uint16", "bool", "complex64"]


def save_and_restore_dtypes(rank, folder):
    def state(layout, scale):
        return {n: spread((scale * numbers((4, 4))).to(getattr(torch, n)), layout) for n in DTYPES}

    manager_of(folder).save(1, state("rows", 1))
    manager_of(folder).restore(into=(into := state("columns", 0)))
    for name, expected in state("columns", 1).items():
        assert into[name].to_local().tolist() == expected.to_local().tolist()


def test_any_dtype_is_sharded_and_edit_makes_it_whole_for_tensorflow(four, tf, tmp_path):
    four.run(save_and_restore_dtypes, tmp_path / "run")
    assert checkpoint.load_checkpoint(tmp_path / "run").info("float16").slice_count == 4
    checkpoint.edit(tmp_path / "run", whole := str(tmp_path / "whole"), max_shard_size=16)
    for name in ("float16", "uint16", "bfloat16"):
        assert tf.train.load_variable(whole, name).tolist() == numbers((4, 4)).tolist()


def save_without_saying_distributed(rank, folder):
    manager = checkpoint.CheckpointManager(folder)
    with pytest.raises(errors.InvalidArgumentError, match="distributed=True"):
        manager.save(0, {"w": spread(numbers((4, 4)), "rows")})
    for _ in range(2):  # A rank may replace its own.
        checkpoint.CheckpointManager(folder / f"rank{rank}").save(1, {"own": rank})
    dist.barrier()  # Once step 1 is saved, a late rank's step 0 is refused for another reason.
    if rank == 0:
        manager.save(1, {"w": rank})
    dist.barrier()
    if rank > 0:
        with pytest.raises(errors.ConflictError, match=r"rank 0 has saved.*distributed=True"):
            manager.save(1, {"w": rank})


def test_without_distributed_the_error_names_it(four, tmp_path):
    four.run(save_without_saying_distributed, tmp_path)
    assert checkpoint.load(tmp_path)["w"] == 0


def resume_ddp_with_batch_norm(rank, folder):
    def build(seed):
        torch.manual_seed(seed + rank)
        layers = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        own = {f"rank{rank}": {"random": torch.default_generator}}
        return model, {"model": layers, "optimizer": torch.optim.Adam(layers.parameters())} | own

    def train(model, state):
        for _ in range(2):
            state["optimizer"].zero_grad()
            model(torch.randn(5, 3)).pow(3).sum().backward()
            state["optimizer"].step()
        return gathered(model.state_dict())

    train(*(first := build(0)))
    manager_of(folder).save(2, first[1])
    expected, second = train(*first), build(10)
    manager_of(folder).restore(into=second[1])
    assert train(*second) == expected
    return expected["module.1.running_mean"]


def test_ddp_with_batch_norm_resumes_bit_for_bit(four, tmp_path):
    means = four.run(resume_ddp_with_batch_norm, tmp_path)
    assert means[0] != means[1]


def reduce_while_saving(rank, url):
    tensor, count = spread(numbers((1000, 1000)), "rows"), 0
    with manager_of(url) as manager:
        for step in range(3):
            time.sleep(0.05 * rank)
            saving, pending = manager.save_async(step, {"w": tensor}), 4
            while pending:
                dist.all_reduce(votes := torch.tensor([not saving.done(), count := count + 1]))
                pending = votes[0].item()
                assert votes[1] == 4 * count


def save_while_forming_a_group(rank, folder):
    """Rank 0 waits for its save, while the others wait for rank 0 inside the store."""
    with manager_of(folder, timeout=20) as manager:
        manager.save_async(1, {"w": spread(numbers((100, 100)), "rows")})
        if rank == 0:
            assert manager.latest_step == 1
        dist.barrier(dist.new_group())


def test_a_background_save_goes_on_while_the_loop_waits_in_the_store(four, tmp_path):
    four.run(save_while_forming_a_group, tmp_path)
    np.testing.assert_array_equal(checkpoint.load(tmp_path)["w"], numbers((100, 100)))


def restore_rows(rank, url, endpoint):
    tffs.configure("s3", endpoint_url=endpoint)
    manager_of(url).restore(into={"w": (found := spread(torch.zeros(1000, 1000), "rows twice"))})
    assert_holds(found, spread(numbers((1000, 1000)), "rows twice"))


def point_at(rank, environment):
    os.environ.update(environment)
    tffs.configure("s3", endpoint_url=environment["AWS_ENDPOINT_URL"])


def test_on_s3_beside_the_loops_own_collectives(four, s3_url, s3_proxy):
    four.run(point_at, dict(os.environ))
    four.run(reduce_while_saving, s3_url)
    s3_proxy.requests.clear()
    four.run(restore_rows, s3_url, s3_proxy.endpoint)
    data = [request for request in s3_proxy.requests if ".data-" in request.path]
    assert len(data) <= 8 and sum(request.received for request in data) < 4.7e6


def model_and_optimizer(layout):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(len(layout))
    model = torch.nn.Sequential(torch.nn.Embedding(301, 256), torch.nn.Linear(256, 301))
    model[1].weight = model[0].weight
    names = ("replicas", "shards")[-np.ndim(layout) :]
    fully_shard(model, mesh=DeviceMesh("cpu", layout, mesh_dim_names=names))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01 * len(layout))
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def state_for_dcp(layout):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = get_state_dict(*model_and_optimizer(layout))
    seed = len(layout)
    extras = {"epoch": seed, "pair": (torch.full((2,), seed), "x"), "array": np.full(3, seed)}
    return {"model": model, "optimizer": optimizer, "more": [extras, torch.full((), seed), None]}


def gathered(state):
    def plain(leaf):
        leaf = leaf.full_tensor() if isinstance(leaf, DTensor) else leaf
        return (type(leaf), leaf.tolist()) if hasattr(leaf, "tolist") else leaf

    return tree_map(plain, state)


def round_trip_through_dcp(rank, folder):
    saved = state_for_dcp(LINE)
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for name in ("first", "cached"):
        dcp.save(saved, storage_writer=tffs.torch.StorageWriter(folder / name), planner=planner)
    writer = tffs.torch.StorageWriter()
    dcp.async_save(saved, storage_writer=writer, checkpoint_id=folder / "async").result()
    manager_of(folder / "run").save(1, saved)
    for name in ("first", "cached", "async", "run"):
        dcp.load(
            into := state_for_dcp(GRID), storage_reader=tffs.torch.StorageReader(folder / name)
        )
        assert gathered(into) == gathered(saved)
    return saved["model"]["1.weight"].full_tensor().numpy()


def test_dcp_saves_and_loads_ordinary_checkpoints(four, tmp_path):
    (tmp_path / "first").mkdir()
    weight = four.run(round_trip_through_dcp, tmp_path)[0]
    tree = checkpoint.load_tree(tmp_path / "async")
    np.testing.assert_array_equal(tree["model"]["1.weight"], weight)
    assert tree["more"][0]["epoch"] == 4 and tree["optimizer"]["param_groups"][0]["lr"] == 0.04
    stored = b"".join(path.read_bytes() for path in (tmp_path / "first").iterdir())
    assert b"data.pkl" not in stored and len(stored) < 3.2 * weight.nbytes


def save_differing_through_dcp(rank, folder):
    from unittest import mock

    state = {"seed": rank, "same": torch.ones(2), "own": torch.full((2,), rank)}
    with mock.patch("tffs.torch.writer._log") as log:
        dcp.save(state, storage_writer=tffs.torch.StorageWriter(folder))
    return [call.args[1] for call in log.warning.call_args_list]


def test_dcp_says_which_values_differ_between_ranks(four, tmp_path):
    assert four.run(save_differing_through_dcp, tmp_path)[0] == ["'seed', 'own'"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_in_one_process(tmp_path):
    from torch.distributed.checkpoint.api import CheckpointException

    checkpoint.save(tmp_path / "m.safetensors", {"w": numbers((2, 2))})
    into = {"w": torch.zeros(2, 2, dtype=torch.bfloat16)}
    dcp.load(into, storage_reader=tffs.torch.StorageReader(tmp_path / "m.safetensors"))
    assert into["w"].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(CheckpointException, match="object"):
        dcp.save({**into, "x": object()}, storage_writer=tffs.torch.StorageWriter(tmp_path / "a"))
    assert not list((tmp_path / "a").iterdir())


def save_as_one_dies(rank, folder, victim):
    from tffs.checkpoint.writing import shares

    manager = manager_of(folder, timeout=2)
    dist.barrier()
    if rank == victim:
        shares._add = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises((errors.DeadlineExceededError, errors.UnavailableError), match="died"):
        manager.save(2, {f"rank{rank}": torch.ones(3)})


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_gives_the_other_an_error(tmp_path, victim):
    with ranks.running(ranks.join_torch, 2) as pair:
        pair.start(save_as_one_dies, tmp_path, victim)
        pair.result(1 - victim)
    assert checkpoint.CheckpointManager(tmp_path).steps == []
