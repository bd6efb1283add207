"""The long crash run: `python -m tests.faults.crash [PART...]`. It stops at the first loss."""

import argparse
import contextlib
import logging
import os
import sys
import tempfile
from functools import partial

from tests.faults import caches, power, processes, rollbacks
from tests.faults import injection as faults
from tests.faults.scenarios import COPIES, EXPORTS, INCREMENTS, SCENARIOS
from tests.support import mounts
from tests.support.servers import azure, gcs, s3

_KILLED = [SCENARIOS[name] for name in ("overwrite", "ranks", "managed")]
_WRITING = [SCENARIOS["new"], *_KILLED]


def parts(tf, local, server, gcs_server, azure_server):
    """For each part, the runs that make it up. Each returns its number of faults."""
    every, bucket = list(SCENARIOS.values()), server.new_bucket()

    exports, increments = list(EXPORTS.values()), list(INCREMENTS.values())

    def calls(root, modes, scenarios=every, **options):
        sweep = partial(faults.sweep_calls, tf, root=root, **options)
        return [partial(sweep, scenario, mode=mode) for scenario in scenarios for mode in modes]

    def requests(mode, store=server, module=s3, scenarios=every):
        sweep = partial(faults.sweep_requests, tf, server=store, pointed_at=module.pointed_at)
        return [partial(sweep, scenario, mode=mode) for scenario in scenarios]

    def kills(root, count, scenarios=_KILLED):
        return [partial(processes.kill_at_random, tf, s, root, count) for s in scenarios]

    def on_store(name, store, module):
        root = store.new_bucket()
        return {
            f"{name}-outages": requests("outage", store, module),
            f"{name}-replies": requests("lost reply", store, module),
            f"{name}-kills": kills(root, 5),
            f"{name}-races": [partial(processes.race, tf, root, 10)],
        }

    def reuse_on(name, store, module):
        scenarios = [*increments, *COPIES.values()]
        return {
            f"reuse-{name}": [
                *requests("outage", store, module, scenarios),
                *requests("lost reply", store, module, scenarios),
                *kills(store.new_bucket(), 5, increments),
            ]
        }

    def kills_on(program):
        with program(server.endpoint, server.new_bucket()) as folder:
            return sum(run() for run in kills(folder, 5, [*_KILLED, EXPORTS["safetensors"]]))

    def race_two_hosts(forwards_locks):
        disk = tempfile.mkdtemp(dir=local)
        with mounts.bindfs(disk, forwards_locks) as a, mounts.bindfs(disk, forwards_locks) as b:
            return processes.race_between_hosts(
                tf, disk, [a, b], 150, has_one_winner=forwards_locks
            )

    return {
        "local-calls": calls(local, faults.MODES),
        "basic-calls": calls(local, faults.MODES, basic=True),
        "local-power": [partial(power.sweep_power_cuts, tf, s, local, draws=12) for s in every],
        "local-kills": kills(local, 100),
        "local-full": [partial(processes.fill_disk, tf, s, local) for s in _WRITING],
        "local-races": [partial(processes.race, tf, local, 50)],
        "s3-calls": calls(bucket, ["once"]),
        "s3-outages": requests("outage"),
        "s3-replies": requests("lost reply"),
        "s3-kills": kills(bucket, 20),
        "s3-races": [partial(processes.race, tf, bucket, 30)],
        "export-calls": calls(local, faults.MODES, exports),
        "export-power": [partial(power.sweep_power_cuts, tf, s, local, draws=12) for s in exports],
        "export-kills": kills(local, 40, exports[1:]),
        "export-full": [partial(processes.fill_disk, tf, s, local) for s in exports],
        "export-s3": [
            *requests("outage", scenarios=exports),
            *requests("lost reply", scenarios=exports),
        ],
        "reuse-calls": calls(local, faults.MODES, increments),
        "reuse-power": [
            partial(power.sweep_power_cuts, tf, s, local, draws=12) for s in increments
        ],
        "reuse-kills": kills(local, 40, increments),
        **reuse_on("s3", server, s3),
        **reuse_on("gcs", gcs_server, gcs),
        **reuse_on("azure", azure_server, azure),
        **rollbacks.parts(tf, local, server),
        "cache-kills": [partial(caches.kill_at_random, bucket, local, 60)],
        "cache-calls": [partial(caches.sweep_system_calls, bucket, local, m) for m in caches.MODES],
        "cache-full": [partial(caches.fill_disk, bucket, local, 100_000)],
        **on_store("gcs", gcs_server, gcs),
        **on_store("azure", azure_server, azure),
        "mount-kills": [partial(kills_on, program) for program in (mounts.rclone, mounts.s3fs)],
        "mount-races": [partial(race_two_hosts, forwards) for forwards in (True, False)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART", help="by default, all")
    names = parser.parse_args().names
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for library in ("tffs", "azure"):  # Both would report each injected fault.
        logging.getLogger(library).setLevel(logging.CRITICAL)
    import tensorflow as tf

    total = 0
    with contextlib.ExitStack() as stack:
        local = stack.enter_context(tempfile.TemporaryDirectory(prefix="tffs-crash-"))
        servers = s3.s3_server(), gcs.gcs_server(), azure.azure_server()
        runs = parts(tf, local, *map(stack.enter_context, servers))
        if unknown := set(names) - runs.keys():
            parser.error(f"no part {unknown.pop()!r}; there are {', '.join(runs)}")
        print("S3 server:", "MinIO" if s3.has_minio() else "moto")
        for name in names or runs:
            try:
                count = sum(run() for run in runs[name])
            except mounts.MountUnavailableError as error:
                print(f"{name:14} skipped: {error}")
                continue
            print(f"{name:14} {count:5} faults, nothing lost", flush=True)
            total += count
    print(f"{'in all':14} {total:5} faults, nothing lost")


if __name__ == "__main__":
    if not __debug__:
        sys.exit("the checks are assertions, so run this without -O")
    main()
