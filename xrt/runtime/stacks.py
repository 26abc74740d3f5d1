"""Reads the stacks of other threads while they run."""

import sys
import traceback
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple

from xrt.runtime.garbage import collection_paused


class Frame(NamedTuple):
    code: CodeType
    line: int
    module: str


def stacks_of(threads: Iterable[int | None]) -> dict[int, list[Frame]]:
    """Innermost first. No frame may outlive this call, since a frame keeps its arrays on the device."""
    # Python 3.11 can collect while it makes a frame object, and JAX's collection callback then lets the
    # other thread return from that frame. Reading it ends the process with a segmentation fault.
    with collection_paused():
        frames = sys._current_frames()
        try:
            return {
                thread: [
                    Frame(frame.f_code, line, frame.f_globals.get("__name__", ""))
                    for frame, line in traceback.walk_stack(frames[thread])
                ]
                for thread in threads
                if thread in frames
            }
        finally:
            frames.clear()  # It holds this very frame, and that cycle would last until the next collection.
