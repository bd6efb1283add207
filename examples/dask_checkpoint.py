"""Saves a Dask array from worker processes, and loads it in other blocks.

python examples/dask_checkpoint.py /tmp/run/model
python examples/dask_checkpoint.py s3://my-bucket/run/model
"""

import sys

import dask.array as da
from distributed import Client

from tffs import checkpoint

if __name__ == "__main__":
    with Client(n_workers=2, host="127.0.0.1", dashboard_address=None):
        table = da.random.default_rng(0).random((20_000, 1024), "float32", chunks=(5000, -1))
        prefix = checkpoint.save(sys.argv[1], {"table": table, "step": 100})
        loaded = checkpoint.load_dask(prefix, "table", chunks=(4000, -1))["table"]
        print("equal:", (loaded == table).all().compute())
