"""Line plots in the terminal."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import plotext
from rich.text import Text

from banditstream.report import format_number

_TICK_COUNT = 6


class Line(NamedTuple):
    xs: Sequence[float]
    ys: Sequence[float]
    colour: str
    marker: str = "braille"


def render_plot(title: str, lines: Sequence[Line], width: int, height: int) -> Text:
    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, height)
    figure.theme("colorless")
    figure.title(title)
    for line in lines:
        marker = plotext.marker(line.marker, plotext.pixel(foreground=line.colour))
        figure.draw(figure.signal(list(line.xs), list(line.ys), marker=marker).lines())
    # plotext would label the ticks 50 and 4,300 as 5.0e1 and 4.3e3.
    xs = np.concatenate([line.xs for line in lines])
    ticks = np.unique(np.linspace(xs.min(), xs.max(), _TICK_COUNT).round(12)).tolist()
    figure.ruler("x").ticks(ticks, list(map(format_number, ticks)))
    return Text.from_ansi(figure.build().string().rstrip(), no_wrap=True)
