"""Showing what a long call is doing."""

import sys
import threading
import warnings
from typing import Self

_REDRAW = 0.5  # Seconds. The clock runs on while nothing finishes, as during compilation.
_UNKNOWN = "{desc}: {n_fmt}{unit} [{elapsed}]"
_UNCOUNTED = "{desc} [{elapsed}]"


class Progress:
    """One bar for the phases of a call, in a terminal or a notebook."""

    def __init__(
        self, show: bool, phase: str = "Compiling", total: int | None = None, unit: str = ""
    ) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress")  # Without widgets, the text bar serves.
            from tqdm.auto import tqdm

        # None keeps it out of logs and pipes. A notebook's stream is no terminal either.
        hidden = True if not show else False if "ipykernel" in sys.modules else None
        self.bar = tqdm(
            unit_scale=True, leave=False, disable=hidden, bar_format=_UNCOUNTED, smoothing=0
        )
        self._closed = threading.Event()
        self._clock = threading.Thread(target=self._keep_time, daemon=True)
        self.begin(phase, total, unit)

    def __enter__(self) -> Self:
        if not self.bar.disable:
            self._clock.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._clock.is_alive():
            self._clock.join()
        self.bar.close()

    def _keep_time(self) -> None:
        while not self._closed.wait(_REDRAW):
            self.bar.refresh()

    def begin(self, phase: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        """With a `total`, the bar estimates the time left."""
        self.bar.bar_format = None if total else _UNKNOWN if unit else _UNCOUNTED
        self.bar.unit, self.bar.total, self.bar.initial = f" {unit}", total, done
        self.bar.set_description_str(phase, refresh=False)
        self.bar.reset(total)
        self.bar.update(done)

    def advance(self, count: int = 1) -> None:
        self.bar.update(count)
