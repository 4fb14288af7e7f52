"""A progress bar on stderr for slow transfers."""

import sys
import time
from typing import Any, Self

lazy from tqdm import tqdm

DISPLAY_DELAY = 1.0
"""The seconds that a transfer must last before its bar is shown."""


class ProgressBar:
    """Counts transferred bytes. The bar is shown only with a `label`, and only on a terminal."""

    def __init__(self, label: str | None, total_size: int | None = None) -> None:
        self._label = label
        self._total_size = total_size
        self._transferred_size = 0
        self._display_time = time.monotonic() + DISPLAY_DELAY
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, size: int) -> None:
        self._transferred_size += size
        # The archive's headers are counted too, so the count can exceed the total.
        position = min(self._transferred_size, self._total_size or self._transferred_size)
        if self._bar is not None:
            self._bar.update(position - self._bar.n)
        elif self._should_display():
            self._bar = tqdm(
                desc=self._label,
                total=self._total_size,
                initial=position,
                unit="B",
                unit_scale=True,
                leave=False,
            )

    def _should_display(self) -> bool:
        is_due = self._label and time.monotonic() > self._display_time
        return bool(is_due and sys.stderr and sys.stderr.isatty())
