"""Beside TensorStore and torch.distributed.checkpoint, where they are installed.

Both sync their files by default. TensorStore writes Zarr 3 with CRC-32C and no compression;
PyTorch takes no checksum, and loads into tensors that it is given, which are new here as ours are.
"""

import importlib.util
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import Row, compare, empty
from benchmarks.workloads import Tensors
from tffs import checkpoint


def tensorstore_jobs(folder: Path, tensors: Tensors) -> tuple:
    import tensorstore as ts

    def spec(name: str) -> dict:
        return {"driver": "zarr3", "kvstore": f"file://{folder}/{name}/"}

    def save() -> None:
        codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
        stores = [
            ts.open(
                spec(name) | {"metadata": {"codecs": codecs}},
                create=True,
                dtype=array.dtype,
                shape=array.shape,
                chunk_layout=ts.ChunkLayout(chunk_shape=(min(len(array), 4096), *array.shape[1:])),
            )
            for name, array in tensors.items()
        ]
        writes = [
            store.result().write(array, can_reference_source_data_indefinitely=True)
            for store, array in zip(stores, tensors.values(), strict=True)
        ]
        for write in writes:
            write.result()

    def load() -> list:
        stores = [ts.open(spec(name)) for name in tensors]
        return [read.result() for read in [store.result().read() for store in stores]]

    return save, load


def torch_jobs(folder: Path, tensors: Tensors) -> tuple:
    import torch
    import torch.distributed.checkpoint as dcp

    state = {name: torch.from_numpy(array) for name, array in tensors.items()}

    def load() -> dict:
        loaded = {name: torch.empty_like(tensor) for name, tensor in state.items()}
        dcp.load(loaded, checkpoint_id=folder, no_dist=True)
        return loaded

    return partial(dcp.save, state, checkpoint_id=folder, no_dist=True), load


PEERS = {"TensorStore": ("tensorstore", tensorstore_jobs), "torch DCP": ("torch", torch_jobs)}


def run(workdir: Path) -> Iterator[Row]:
    warnings.simplefilter("ignore")
    folder = workdir / "files"
    installed = {
        peer: jobs for peer, (name, jobs) in PEERS.items() if importlib.util.find_spec(name)
    }
    for peer in PEERS.keys() - installed.keys():
        print(f"Skipped {peer}: `make bench-peers` installs it.")
    for label, tensors in {"large": workloads.large(), "2,000 small": workloads.many(2000)}.items():
        saves, loads = {}, {}
        for number, (peer, jobs) in enumerate(installed.items()):
            saves[peer], loads[peer] = jobs(folder / str(number), tensors)
        save = partial(checkpoint.save, folder / "m", tensors)
        yield from compare(f"save {label}, durable", save, saves, None, 3, partial(empty, folder))
        empty(folder)
        for job in (save, *saves.values()):
            job()
        yield from compare(f"load {label}", partial(checkpoint.load, folder / "m"), loads, None, 3)
