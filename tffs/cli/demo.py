"""`tffs demo`."""

import tempfile

import click
import numpy as np

from tffs import checkpoint, errors
from tffs.cli import inspect, output, verify


@click.command("demo")
def command() -> None:
    """Try tffs on a small model. It uses a temporary folder."""
    random = np.random.default_rng(0)
    model = {
        "embedding": random.standard_normal((4096, 128), np.float32),
        "dense/kernel": random.standard_normal((128, 64), np.float32),
        "dense/bias": np.zeros(64, np.float32),
        "step": np.array(1000),
        "vocabulary": np.array([b"the", b"quick", b"fox"], object),
    }
    with tempfile.TemporaryDirectory(prefix="tffs-demo-") as folder:
        prefix = f"{folder}/model"
        click.secho(f">>> checkpoint.save({prefix!r}, model, ...)", bold=True)
        checkpoint.save(prefix, model, metadata={"run": "demo"}, max_shard_size=1 << 20)
        for step in (inspect.command, verify.command):
            click.secho(f"\n$ tffs {step.name} {prefix}", bold=True)
            step.main([prefix], standalone_mode=False)
        click.secho(f"\n>>> checkpoint.load({prefix!r})", bold=True)
        loaded = checkpoint.load(prefix)
    if not all(np.array_equal(loaded[name], array) for name, array in model.items()):
        raise errors.DataLossError("the loaded model differs from the saved one", prefix)
    click.echo(f"{output.counted(len(loaded), 'tensor')}, equal to those that were saved")
