"""Peak memory of one call, in a fresh process. Needs Linux's /proc."""

import subprocess
import sys

_SCRIPT = """
import re, numpy as np
from tffs import checkpoint
from benchmarks import workloads
def status(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
{setup}
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
result = {call}
kept = sum(array.nbytes for array in result.values()) if isinstance(result, dict) else 0
print(status("VmHWM") - before - kept)
"""


def extra_megabytes(call: str, setup: str = "") -> float:
    """The peak beyond what `setup` holds, and beyond the bytes of the arrays that are returned."""
    script = _SCRIPT.format(setup=setup, call=call)
    return int(subprocess.check_output([sys.executable, "-c", script])) / 1e6
