"""SVG charts. Writing SVG directly takes milliseconds, and the viewer's fonts render any name."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from markupsafe import Markup, escape

TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1f2933", "#64707d", "#e3e7eb"
COLORS: tuple[str, ...] = ("#2563a8", "#e0822b", "#2f9268", "#c8434f", "#8465b8", "#8c6244")
COLORS += ("#d977b4", "#6b7785", "#a8a82c", "#35aec4", "#1d2f5c", "#f0c040")
WIDTH = 440
MAX_POINTS = 250  # Of a curve. Longer curves are averaged down.
MAX_LABEL_WIDTH = 150
# XML cannot represent these, but a file name may contain them.
INVALID_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

type Curve = Sequence[Sequence[float]]  # Points (x, y), or (x, y, deviation).


def replace_invalid_characters(text: str) -> str:
    return INVALID_CHARACTERS.sub("\ufffd", text)


def _get_color(n: int) -> str:
    return COLORS[n] if n < len(COLORS) else f"hsl({n * 137.5 % 360:.0f},55%,{35 + n % 3 * 12}%)"


def draw_curves(
    series: Mapping[str, Curve], x_label: str, y_label: str = "", height: int = 280
) -> Markup:
    """Returns a line chart.

    Args:
        series: The points of each line, by name. Points with a deviation get an error bar.
        x_label: The horizontal axis's label.
        y_label: The vertical axis's label.
        height: Of the plot area, in pixels.
    """
    lines = {name: _downsample(np.array(points, float)) for name, points in series.items()}
    points = np.concatenate(list(lines.values()))
    deviations = points[:, 2:].sum(1)
    x_ticks = _compute_ticks(min(points[:, 0].min(), 0), points[:, 0].max())
    y_ticks = _compute_ticks((points[:, 1] - deviations).min(), (points[:, 1] + deviations).max())
    left, right, top, bottom = 52, WIDTH - 20, 12, 12 + height

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        pixel_x = np.interp(x, x_ticks[[0, -1]], (left, right))
        return float(pixel_x), float(np.interp(y, y_ticks[[0, -1]], (bottom, top)))

    elements = [_draw_text(x_label, (left + right) / 2, bottom + 36)]
    elements += [_draw_text(y_label, -(top + bottom) / 2, 13, transform="rotate(-90)")]
    elements += [_draw_text(_format_tick(x), to_pixels(x, 0)[0], bottom + 18) for x in x_ticks]
    for tick in y_ticks:
        y = to_pixels(0, tick)[1]
        elements.append(_draw_path([(left, y), (right, y)], GRID_COLOR))
        elements.append(_draw_text(_format_tick(tick), left - 7, y + 4, "end"))
    for n, line in reversed(list(enumerate(lines.values()))):  # The first is drawn on top.
        color = _get_color(n)
        elements.append(_draw_path([to_pixels(x, y) for x, y, *_ in line], color, 2))
        for x, y, *deviation in line if line.shape[1] > 2 or len(line) == 1 else ():
            for d in deviation:
                elements.append(_draw_path([to_pixels(x, y - d), to_pixels(x, y + d)], color))
            elements.append(_draw_dot(*to_pixels(x, y), 3.5, fill=color))
    return _create_document(elements, bottom + 44, list(lines) if len(lines) > 1 else ())


def draw_scatter(points: np.ndarray, groups: np.ndarray, names: Sequence[str]) -> Markup:
    """Returns a scatter plot of (N, 2) `points`, colored by their index into `names`."""
    extent, low, high = 320, points.min(0), points.max(0)
    pixels = (points - (low + high) / 2) * (extent - 20) / ((high - low).max() or 1)
    dots = []
    for (x, y), group in zip(pixels, groups, strict=True):
        title = _create_element("title", names[group])
        dots.append(_draw_dot(WIDTH / 2 + x, extent / 2 + y, 2.8, title, fill=_get_color(group)))
    legend = names if len(names) <= len(COLORS) else ()
    return _create_document([_create_element("g", *dots, fill_opacity=0.7)], extent, legend)


def draw_bars(names: Sequence[str], series: Mapping[str, Sequence[float]]) -> Markup:
    """Returns a chart of percentages: a bar for the first series, and a dot for each other."""
    left, pitch = _compute_margin(names), 21
    scale = (WIDTH - left - 55) / max(map(max, series.values()))
    elements = []
    for row, (name, first, *others) in enumerate(zip(names, *series.values(), strict=True)):
        y = 14 + row * pitch
        elements.append(_draw_label(name, left - 8, y + 4, "end"))
        elements.append(_draw_path([(left, y), (left + first * scale, y)], _get_color(0), 12))
        for n, value in enumerate(others, 1):
            x = left + value * scale
            elements.append(_draw_dot(x, y, 3.5, fill=_get_color(n), stroke="white"))
        elements.append(_draw_text(f"{first:.1f}%", WIDTH - 4, y + 4, "end"))
    return _create_document(elements, 10 + len(names) * pitch, list(series))


def draw_confusion_matrix(names: Sequence[str], counts: np.ndarray, totals: np.ndarray) -> Markup:
    """Returns a confusion matrix: true classes in rows, shaded by the fraction of `totals`."""
    margin = _compute_margin(names)
    cell = min(max((WIDTH - margin - 25) / len(names), 19), 60)
    left, extent = margin + 20, cell * len(names)
    elements = [_draw_text("true class", -extent / 2, 13, transform="rotate(-90)")]
    elements.append(_draw_square(left, 1, extent, fill="none", stroke=GRID_COLOR))
    is_horizontal = margin - 12 <= cell
    for n, name in enumerate(names):
        center = (n + 0.5) * cell
        elements.append(_draw_label(name, left - 7, center + 5, "end"))
        elements.append(
            _draw_label(name, left + center, extent + 18, "middle")
            if is_horizontal
            else _draw_label(name, -extent - 8, left + center + 4, "end", transform="rotate(-90)")
        )
    for true, predicted in np.argwhere(counts).tolist():
        count, x, y = counts[true, predicted], left + predicted * cell, 1 + true * cell
        opacity = math.sqrt(count / totals[true])
        title = _create_element("title", f"{names[true]} → {names[predicted]}: {count}")
        fill = COLORS[0 if true == predicted else 3]
        box = _draw_square(x, y, cell, fill=fill, fill_opacity=opacity)
        size = min(12, 1.5 * cell / len(str(count)), 0.55 * cell)
        color = "white" if opacity > 0.7 else TEXT_COLOR
        number = _draw_text(str(count), x + cell / 2, y + cell / 2 + 4, font_size=size, fill=color)
        elements.append(_create_element("g", title, box, number))
    bottom = extent + (38 if is_horizontal else margin + 14)
    elements.append(_draw_text("predicted class", left + extent / 2, bottom))
    return _create_document(elements, bottom + 8, width=max(WIDTH, left + extent + 4))


def draw_image_grid(headings: Sequence[str], rows: Mapping[str, Sequence[str]]) -> Markup:
    """Returns a grid of images, given as data URIs, with row names and column headings."""
    left, extent, pitch = _compute_margin(list(rows)), 84, 90
    elements = [_draw_text(h, left + n * pitch + extent / 2, 16) for n, h in enumerate(headings)]
    for row, (name, images) in enumerate(rows.items()):
        y = 26 + row * pitch
        elements.append(_draw_label(name, left - 8, y + extent / 2 + 4, "end"))
        for n, image in enumerate(images):
            box = {"x": left + n * pitch, "y": y, "width": extent, "height": extent}
            elements.append(_create_element("image", href=image, **box))
    return _create_document(elements, 26 + len(rows) * pitch, width=left + len(headings) * pitch)


def _create_document(
    elements: list[Markup], height: float, legend: Sequence[str] = (), width: float = WIDTH
) -> Markup:
    """Returns a standalone SVG document, with a color legend below `elements`."""
    lines: list[list[tuple[int, float]]] = [[]]
    for n, name in enumerate(legend):
        length = 28 + _estimate_width(_truncate(name))
        if sum(used for _, used in lines[-1]) + length > width:
            lines.append([])
        lines[-1].append((n, length))
    for line in lines if legend else ():
        x = (width - sum(length for _, length in line)) / 2 + 10
        for n, length in line:
            elements.append(_draw_dot(x, height + 9, 4.5, fill=_get_color(n)))
            elements.append(_draw_label(legend[n], x + 9, height + 13))
            x += length
        height += 21
    svg = _create_element(
        "svg",
        _create_element("rect", width="100%", height="100%", fill="white"),
        *elements,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width:.0f} {height:.0f}",
        width=round(width),
        height=round(height),
        font_family="system-ui, sans-serif",
        font_size=12,
        fill=MUTED_COLOR,
    )
    return Markup(replace_invalid_characters(svg))


def _create_element(name: str, *children: str, **attributes: str | float) -> Markup:
    """Escapes all text that is not `Markup`. The keyword `stroke_width` becomes stroke-width."""
    start = name
    for attribute, value in attributes.items():
        text = escape(value) if isinstance(value, str) else f"{value:.2f}".rstrip("0").rstrip(".")
        start += f' {attribute.replace("_", "-")}="{text}"'
    return Markup(f"<{start}>{''.join(map(escape, children))}</{name}>")


def _draw_text(
    text: str, x: float, y: float, anchor: str = "middle", **style: str | float
) -> Markup:
    return _create_element("text", text, x=x, y=y, text_anchor=anchor, **style)


def _draw_label(name: str, x: float, y: float, anchor: str = "start", **style: str) -> Markup:
    """Draws a user's name, truncated to fit, with the full name as its tooltip."""
    text = _truncate(name) + _create_element("title", name)
    return _draw_text(text, x, y, anchor, fill=TEXT_COLOR, **style)


def _draw_square(x: float, y: float, size: float, **style: str | float) -> Markup:
    return _create_element("rect", x=x, y=y, width=size, height=size, **style)


def _draw_dot(x: float, y: float, radius: float, *children: str, **style: str) -> Markup:
    return _create_element("circle", *children, cx=x, cy=y, r=radius, **style)


def _draw_path(points: Sequence[tuple[float, float]], stroke: str, width: float = 1) -> Markup:
    d = "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points)
    return _create_element(
        "path", d=d, fill="none", stroke=stroke, stroke_width=width, stroke_linejoin="round"
    )


def _estimate_width(text: str) -> float:
    """Returns the approximate rendered width, in pixels."""
    return sum(12 if unicodedata.east_asian_width(character) in "WF" else 7 for character in text)


def _truncate(name: str) -> str:
    fitting_count = sum(end <= MAX_LABEL_WIDTH for end in accumulate(map(_estimate_width, name)))
    return name if fitting_count == len(name) else name[: fitting_count - 1] + "…"


def _compute_margin(names: Sequence[str]) -> float:
    return 14 + max(_estimate_width(_truncate(name)) for name in names)


def _compute_ticks(low: float, high: float) -> np.ndarray:
    """Returns round, evenly spaced values that enclose the range."""
    if high - low <= 1e-6 * max(abs(high), 1e-6):
        low, high = (low - 1, low) if low >= 1 else (low, low + 1)
    magnitude = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(magnitude * n for n in (1, 2, 5, 10) if high - low <= 5.001 * magnitude * n)
    return step * np.arange(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)


def _format_tick(x: float) -> str:
    return (f"{x / 1000:g}k" if abs(x) >= 10_000 else f"{x:g}").replace("-", "−")


def _downsample(points: np.ndarray) -> np.ndarray:
    chunks = np.array_split(points, min(len(points), MAX_POINTS))
    return np.array([chunk.mean(0) for chunk in chunks])
