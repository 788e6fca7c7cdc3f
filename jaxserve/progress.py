"""Progress bars that leave nothing behind in the caller's process."""

import threading
import time

from tqdm.auto import tqdm

_REDRAW_SECONDS = 0.25


class ProgressBar(tqdm):
    monitor_interval = 0  # Otherwise the first bar starts a thread that never ends.


# tqdm's own lock is from `multiprocessing`, and making it fixes the process's start method.
ProgressBar.set_lock(threading.RLock())


class TokenBar(ProgressBar):
    """Counts tokens towards the most that the prompts may draw.

    A prompt that ends early is credited with the rest. The rates are of real tokens.
    """

    def __init__(self, prompts: int, allowed_tokens: int, shown: bool) -> None:
        self._prompts = prompts
        self._allowed = allowed_tokens
        self._finished = 0
        self._unused = 0  # tokens that finished prompts did not draw
        self._before = (0, 0)
        self._due = 0.0
        layout = "{percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"
        super().__init__(total=allowed_tokens, bar_format=layout, disable=not shown)

    def start(self, computed: int, generated: int) -> None:
        """Takes the engine's running counts of prompt tokens and of new tokens."""
        self._before = (computed, generated)

    def finish_prompt(self, unused_tokens: int) -> None:
        self._finished += 1
        self._unused += unused_tokens

    def advance(self, computed: int, generated: int) -> None:
        """Takes the same counts after a step. Most calls only read the clock."""
        now = time.monotonic()
        if now < self._due and self._finished < self._prompts:
            return
        self._due = now + _REDRAW_SECONDS
        computed -= self._before[0]
        generated -= self._before[1]
        seconds = max(self.format_dict["elapsed"], 1e-6)
        # Requests that are stepped by hand draw tokens too.
        is_done = self._finished == self._prompts
        self.n = self._allowed if is_done else min(generated + self._unused, self._allowed)
        self.set_postfix_str(
            f"{self._finished}/{self._prompts} prompts, {generated} tokens, "
            f"{generated / seconds:.0f} tokens/s out, {computed / seconds:.0f} in"
        )
