"""Runs a module in a network namespace that has nothing but loopback.

Ray may look for cloud metadata services when it starts, so tests start it nowhere else.
"""

import fcntl
import runpy
import socket
import struct
import sys

COMMAND = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "tests.parallel.isolated"]
_SET_FLAGS, _UP = 0x8914, 0x1


def require_isolation():
    if (interfaces := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        sys.exit(f"the network namespace has more than loopback: {interfaces}")


if __name__ == "__main__":
    require_isolation()
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if sys.argv[1:]:
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
