"""Progress bars that leave nothing behind in the caller's process."""

import threading

from tqdm.auto import tqdm


class ProgressBar(tqdm):
    monitor_interval = 0  # Otherwise the first bar starts a thread that never ends.


# tqdm's own lock is from `multiprocessing`, and making it fixes the process's start method.
ProgressBar.set_lock(threading.RLock())
