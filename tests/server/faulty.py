"""`jaxserve serve`, with steps that obey a file: `python -m tests.server.faulty FILE serve ...`"""

import sys
import time
from pathlib import Path

from jaxserve.cli import main
from jaxserve.runtime.launcher import Launcher
from jaxserve.runtime.runner import Runner

orders, launch = Path(sys.argv[1]), Launcher.forward


def fail(*_):
    raise RuntimeError("the device fell off")


def obedient_launch(self, plan):
    while (order := orders.read_text()) == "hold":
        orders.with_suffix(".held").touch()
        time.sleep(0.005)
    launched = launch(self, plan)
    if order == "fail for good":
        Runner.allocate = fail
    if order.startswith("fail"):
        orders.write_text("")
        fail()
    return launched


Launcher.forward = obedient_launch
main(sys.argv[2:])
