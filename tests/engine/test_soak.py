"""A short form of benchmarks/soak.py, in a process whose memory no other test touches."""

import re
import subprocess
import sys
from pathlib import Path


def test_mixed_requests_and_aborts_leave_nothing_behind():
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "benchmarks.soak", "--requests", "2000"]
    report = subprocess.check_output(command, cwd=root, text=True)
    assert "Nothing was left behind" in report and "'error'" not in report
    for stage in ("queued", "in prefill", "in decode", "partly finished"):
        assert f"aborted {stage}" in report
    assert re.search(r"preemptions=[1-9]", report)
