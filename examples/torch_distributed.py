"""Trains a table that is split by rows over the ranks. Any number of ranks can resume it.

    python examples/torch_distributed.py /tmp/run --ranks 3
    python examples/torch_distributed.py /tmp/run --ranks 2

The folder may be a URL. Under `torchrun`, call `init_process_group("gloo")` and then `train`.
"""

import argparse
import tempfile

import torch
import torch.distributed as dist

from tffs import checkpoint

SHAPE = (1000, 64)


def from_rank_0(compute):
    """Computes a value on rank 0, and gives it to every rank."""
    box = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


def save(manager, step, rows, first_row):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sharded = from_rank_0(lambda: manager.begin(step, ranks))
    with sharded.writer(rank) as writer:
        writer.add_slice("embedding", rows, full_shape=SHAPE, start=(first_row, 0))
        if rank == 0:
            writer.add("step", step)
    receipts = [None] * ranks if rank == 0 else None
    dist.gather_object(writer.receipt, receipts)
    return from_rank_0(lambda: manager.commit(sharded, receipts))


def train(directory):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    first, stop = SHAPE[0] * rank // ranks, SHAPE[0] * (rank + 1) // ranks
    manager = checkpoint.CheckpointManager(directory, max_to_keep=2)
    done, rows = 0, torch.arange(first, stop)[:, None] + torch.zeros(SHAPE[1])
    if latest := from_rank_0(lambda: manager.latest_checkpoint):
        with checkpoint.load_checkpoint(latest) as reader:
            done = int(reader.get_tensor("step"))
            rows = torch.from_numpy(reader.get_slice("embedding")[first:stop])
    rows = torch.nn.Parameter(rows)
    optimizer = torch.optim.SGD([rows], lr=1)
    for step in range(done + 1, done + 4):
        optimizer.zero_grad()
        (-rows.sum()).backward()
        optimizer.step()
        prefix = save(manager, step, rows, first)
        if rank == 0:
            print("saved", prefix)


def run_rank(rank, ranks, meeting_place, directory):
    dist.init_process_group("gloo", f"file://{meeting_place}/ranks", world_size=ranks, rank=rank)
    train(directory)
    dist.barrier()  # Gloo can abort an exit that comes straight after a broadcast.
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as place:
        arguments = options.ranks, place, options.directory
        torch.multiprocessing.spawn(run_rank, arguments, nprocs=options.ranks)
