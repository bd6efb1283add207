"""Saves and restores by two processes, and a simulated save by thousands.

The worker is rank 0. It starts a second worker as rank 1, and a job ends when both have done it.
"""

import atexit
import gc
import os
import pickle
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.harness import Library, Worker
from benchmarks.jobs import Job, bare, durably

warnings.simplefilter("ignore")

_TENSORS = 300


def on_two_ranks(how: str, folder: str, workload: str, port: int = 0) -> Job:
    """`how` is a function below. A restore reads what the matching save writes beforehand."""
    if port:
        return _prepare(how, folder, workload, 1, port)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    other, pool = Worker(Library("ranks")), ThreadPoolExecutor(1)
    prepared = pool.submit(
        other.ask, "prepare", "ranks", "on_two_ranks", how, folder, workload, port
    )
    own = _prepare(how, folder, workload, 0, port)
    prepared.result()
    atexit.register(other.dismiss)  # JAX's own exit hook, which comes next, waits for it.

    def job() -> object:
        theirs = pool.submit(other.ask, "idle")
        return own(), theirs.result()

    return job


def _prepare(how: str, folder: str, workload: str, rank: int, port: int) -> Job:
    framework, library, action = how.split()
    if library == "bare":  # The disk's own limit: each rank writes its half.
        return bare.write_directly(f"{folder}-{rank}", workload, share=0.5)
    state = {"torch": _dtensors, "jax": _jax_arrays}[framework](workload, rank, port)
    save, restore = _LIBRARIES[library](folder, state, framework)
    if action == "restore":
        save()
    gc.freeze()  # Rank 1 collects garbage on rank 0's clock.
    return save if action == "save" else restore


def _dtensors(workload: str, rank: int, port: int) -> dict:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    torch.set_num_threads(1)  # As torchrun sets it.
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank)
    spread = partial(distribute_tensor, device_mesh=DeviceMesh("cpu", [0, 1]), src_data_rank=None)
    return {
        name: spread(torch.from_numpy(array), placements=[Shard(0)]).clone()
        for name, array in workloads.make(workload).items()
    }


def _jax_arrays(workload: str, rank: int, port: int) -> dict:
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    address = f"127.0.0.1:{port}"
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, rank, **options)
    rows, state = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows")), {}
    for name, array in workloads.make(workload).items():
        even = array[: len(array) // 2 * 2]
        state[name.replace("/", "_")] = jax.make_array_from_callback(
            even.shape, rows, even.__getitem__
        )
    return state


def _tffs(folder: str, state: dict, framework: str) -> tuple[Job, Job]:
    from tffs import checkpoint

    manager = checkpoint.CheckpointManager(folder, distributed=True)
    template = {"into" if framework == "torch" else "like": state}
    return partial(manager.save, 1, state), partial(manager.restore, **template)


def _tffs_under_dcp(folder: str, state: dict, framework: str) -> tuple[Job, Job]:
    import torch.distributed.checkpoint as dcp

    from tffs.torch import StorageReader, StorageWriter

    save = partial(dcp.save, state, storage_writer=StorageWriter(folder))
    return save, partial(dcp.load, state, storage_reader=StorageReader(folder))


def _dcp(folder: str, state: dict, framework: str) -> tuple[Job, Job]:
    """It syncs its files itself."""
    import torch.distributed.checkpoint as dcp

    return tuple(partial(call, state, checkpoint_id=folder) for call in (dcp.save, dcp.load))


def _orbax(folder: str, state: dict, framework: str) -> tuple[Job, Job]:
    import orbax.checkpoint as ocp

    checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
    save = durably(partial(checkpointer.save, folder, state), folder)
    return save, partial(checkpointer.restore, folder, args=ocp.args.StandardRestore(state))


_LIBRARIES = {"tffs": _tffs, "tffs.torch": _tffs_under_dcp, "dcp": _dcp, "orbax": _orbax}


def _shard(number: int, rank: int) -> np.ndarray:
    return np.full((2, 4 + number % 10), rank, np.float32)


def write_receipts(prefix: str, ranks: int) -> Job:
    """Plays each rank in turn, and keeps the messages that rank 0 would receive."""
    from tffs import checkpoint

    def job() -> None:
        save, receipts = checkpoint.ShardedSave(prefix, ranks), []
        for rank in range(ranks):
            with save.writer(rank) as writer:
                for number in range(_TENSORS):
                    name, rows = f"model.layers.{number}.weight", _shard(number, rank)
                    shape = 2 * ranks, rows.shape[1]
                    writer.add_slice(name, rows, full_shape=shape, start=(2 * rank, 0))
            receipts.append(pickle.dumps(writer.receipt))
        Path(f"{prefix}.receipts").write_bytes(pickle.dumps((save, receipts)))

    return job


def _import_everything() -> None:
    """Keeps lazy imports off the clock, where they would pass for a cost of the smaller index."""
    from tffs import checkpoint

    checkpoint.load(checkpoint.save("ram://imports/model", {"w": np.ones(1)}))


def commit(prefix: str) -> Job:
    _import_everything()
    save, receipts = pickle.loads(Path(f"{prefix}.receipts").read_bytes())
    return lambda: save.commit(map(pickle.loads, receipts))


def read_own_rows(prefix: str, rank: int) -> Job:
    """As a restore does: it opens the checkpoint, checks the rank's parts, and reads them."""
    from tffs import checkpoint
    from tffs.checkpoint.tensors.boxes import Box

    _import_everything()

    def job() -> None:
        with checkpoint.load_checkpoint(prefix) as reader:
            shapes = {info.name: (2, info.shape[1]) for info in reader.infos()}
            plans = reader.plan_boxes((n, Box((2 * rank, 0), s)) for n, s in shapes.items())
            arrays = [np.empty(shape, np.float32) for shape in shapes.values()]
            reader.read_boxes(zip(plans, arrays, strict=True))
        assert all((array == rank).all() for array in arrays)

    return job
