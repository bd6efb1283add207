"""The examples train on an S3 server, are killed in a background save, and resume bit for bit.

TFFS_LANGUAGE_MODEL names a real model to use in place of a tiny one.
"""

import hashlib
import itertools
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ranks
from tffs import checkpoint, gfile
from tffs.checkpoint.writing import shares

EXAMPLES = Path(__file__).parents[2] / "examples"


def describe_torch(state):
    """Gathers each tensor with PyTorch's own collectives, and gives its hash."""
    import torch

    def describe(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        whole = leaf.full_tensor() if hasattr(leaf, "full_tensor") else leaf
        return hashlib.sha256(whole.numpy()).hexdigest()

    states = {name: holder.state_dict() for name, holder in state.items()}
    return torch.utils._pytree.tree_map(describe, states)


def describe_jax(state):
    import jax
    from jax.experimental.multihost_utils import process_allgather

    leaves = jax.tree.leaves({**state, "key": jax.random.key_data(state["key"])})
    return [process_allgather(leaf, tiled=True).tobytes() for leaf in leaves]


def train(rank, example, describe, *arguments):
    return describe(runpy.run_path(str(EXAMPLES / example))["train"](*arguments))


def die_while_saving_step_4(rank):
    added, add = itertools.count(), shares._add

    def add_or_die(writer, *arguments):
        if rank == 1 and writer.prefix.endswith("-4") and next(added) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        add(writer, *arguments)

    shares._add = add_or_die


def run_torch_program(path, *arguments):
    """As the example's docstring says, but on a free port."""
    options = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={ranks.free_port()}",
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options]
    run_together([[*torchrun, path, *arguments]], GLOO_SOCKET_IFNAME="lo")


def run_jax_program(path, folder):
    address = f"127.0.0.1:{ranks.free_port()}"
    run_together(
        [[sys.executable, path, folder, address, "2", number] for number in "01"],
        JAX_NUM_CPU_DEVICES="2",
        JAX_COORDINATOR_BIND_ADDRESS=address,
        TPU_SKIP_MDS_QUERY="1",  # Or on a TPU host, JAX would ask the metadata server.
    )


def run_together(commands, **variables):
    started = [subprocess.Popen(command, env=os.environ | variables) for command in commands]
    try:
        assert not any(process.wait() for process in started)
    finally:
        for process in started:
            process.terminate()  # torchrun passes this on to its ranks.
            process.wait()


def check_resumes(join, run_program, example, describe, url, *options):
    def arguments(folder):
        return train, example, describe, f"{url}/{folder}", *options

    with ranks.running(join, 2) as pair:
        expected = pair.run(*arguments("undisturbed"))
        pair.run(die_while_saving_step_4)
        pair.start(*arguments("run"))
        with pytest.raises((EOFError, ConnectionError)):
            pair.result(1)
        pair.processes[1].join()
        assert pair.processes[1].exitcode == -signal.SIGKILL
    manager = checkpoint.CheckpointManager(f"{url}/run")
    assert manager.steps == [2]
    run_program(EXAMPLES / example, f"{url}/run", *options)
    assert manager.steps == [4, 6]
    assert expected[0] == expected[1]
    with ranks.running(join, 3) as three:  # The run is over, so they only restore it.
        assert three.run(*arguments("run")) == expected[:1] * 3


def save_tiny_gpt2(folder):
    import transformers

    sizes = {"vocab_size": 1001, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder)


def test_gpt2_under_fsdp2(s3_url, tmp_path):
    pytest.importorskip("transformers")
    if not (model := os.environ.get("TFFS_LANGUAGE_MODEL")):
        save_tiny_gpt2(model := str(tmp_path))
    check_resumes(
        ranks.join_torch, run_torch_program, "torch_fsdp.py", describe_torch, s3_url, model
    )
    with checkpoint.load_checkpoint(f"{s3_url}/run") as reader:
        listed = {info.name: info.nbytes for info in reader.infos()}
        stored = sum(gfile.stat(url).length for url in reader.files())
    [tied] = [size for name, size in listed.items() if "lm_head" in name]
    assert stored < sum(listed.values()) - tied / 2


def test_flax_on_jax_distributed(s3_url):
    pytest.importorskip("flax")
    check_resumes(ranks.join_jax, run_jax_program, "jax_flax.py", describe_jax, s3_url)
