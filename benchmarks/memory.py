"""Peak memory of one call, in a fresh process. Needs Linux's /proc."""

import subprocess
import sys

_SCRIPT = """
import re, sys, numpy as np
from tffs import checkpoint
from benchmarks import workloads
def status(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
{setup}
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
result = {call}
peak = status("VmHWM") - before
def held(thing):
    owner = getattr(thing, "base", getattr(thing, "obj", None))
    return sys.getsizeof(thing) + (0 if owner is None else held(owner))
if isinstance(result, dict):
    peak -= sum(map(held, [result, *result, *result.values()]))
print(peak)
"""


def extra_megabytes(call: str, setup: str = "") -> float:
    """The peak beyond what `setup` holds, and beyond the dict of arrays that is returned."""
    script = _SCRIPT.format(setup=setup, call=call)
    return int(subprocess.check_output([sys.executable, "-c", script])) / 1e6
