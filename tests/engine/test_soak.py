"""A short form of benchmarks/soak.py, in a process whose memory no other test touches."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def soak(*arguments):
    command = [sys.executable, "-m", "benchmarks.soak", *arguments]
    report = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "Nothing was left behind" in report and "'error'" not in report
    return report


def test_mixed_requests_and_aborts_leave_nothing_behind():
    report = soak("--requests", "2000")
    for stage in ("queued", "in prefill", "in decode", "partly finished"):
        assert f"aborted {stage}" in report
    assert re.search(r"preemptions=[1-9]", report)


@pytest.mark.wide
@pytest.mark.parametrize("model", ["window", "recurrent"])
def test_drafts_change_no_answer_and_leave_nothing_behind(model):
    report = soak("--requests", "3000", "--model", model, "--drafts")
    assert re.search(r"accepted_tokens=[1-9]", report)
