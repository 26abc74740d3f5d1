"""What the page's script hands to Plotly."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrt.report.stage_tables import Grid
from xrt.wording import printable

Trace = dict[str, Any]
GUIDE: Trace = {"mode": "lines", "line": {"dash": "dash", "color": "#59636e", "width": 1.5}}
RED = "#cf222e"


@dataclass(frozen=True)
class Chart:
    title: str
    data: list[Trace]
    layout: dict[str, Any]


@dataclass(frozen=True)
class Panel:
    """A part of the page. One with no charts is left out."""

    id: str
    title: str
    about: str
    charts: Sequence[Chart]
    one_at_a_time: bool = False
    notes: Sequence[str] = ()
    grid: Grid | None = None


def plain(text: str) -> str:
    """Plotly reads tags, links among them, and `%{...}` in what it shows."""
    return html.escape(printable(text), quote=False).replace("%{", "&#37;{")


def axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, "automargin": True, "zeroline": False, **more}


def time_axis(usual_seconds: float) -> tuple[float, dict[str, Any]]:
    """What to divide seconds by, and an axis in that unit."""
    unit, scale = ("us", 1e-6) if usual_seconds < 1e-3 else ("ms", 1e-3) if usual_seconds < 1 else ("s", 1)
    return scale, axis(unit, rangemode="tozero")


def rounded(values: np.ndarray | Sequence[float], digits: int = 3) -> list[Any]:
    """To that many significant digits, which keeps the page small. JSON has null for what is not finite."""
    array = np.asarray(values, float)
    shared: dict[str, float] = {}  # A large map has few distinct values, so its cells share the objects.

    def of(part: np.ndarray) -> list[Any]:
        if part.ndim > 1:
            return list(map(of, part))
        texts = (f"{at:.{digits}g}" if math.isfinite(at) else None for at in part.tolist())
        return [text and shared.setdefault(text, float(text)) for text in texts]

    return of(array)
