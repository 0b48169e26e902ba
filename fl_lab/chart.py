"""A picture of who holds what: one bar for each client, cut by class."""

import colorsys
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from fedkeel.command import one_line
from fedkeel.tensors import Array

_LEFT, _BARS, _LEGEND, _TOP, _LINE = 130, 560, 200, 56, 18
_NAMED = 30  # Classes in the legend.
_TEN = "4e79a7 f28e2b e15759 76b7b2 59a14f edc948 b07aa1 ff9da7 9c755f bab0ac".split()  # noqa: SIM905


def _colour(index: int, classes: int) -> str:
    if classes <= len(_TEN):
        return f"#{_TEN[index]}"
    rgb = colorsys.hls_to_rgb(index * 0.618 % 1, 0.42 + 0.12 * (index % 3), 0.55)
    return "#" + "".join(f"{round(255 * part):02x}" for part in rgb)


def holdings_svg(counts: Mapping[str, Array], classes: Sequence[str]) -> bytes:
    step = _LINE if len(counts) <= 40 else max(720 / len(counts), 2)
    height = _TOP + max(step * len(counts), _LINE * (min(len(classes), _NAMED) + 1)) + _LINE
    size = {"width": str(_LEFT + _BARS + _LEGEND), "height": f"{height:.0f}"}
    svg = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg")
    svg.set("style", "font: 12px sans-serif; background: white")

    def text(x: float, y: float, content: str, anchor: str = "start", most: int = 100) -> None:
        shown = one_line(content if len(content) <= most else content[: most - 1] + "…")
        place = {"x": f"{x:.1f}", "y": f"{y:.1f}", "text-anchor": anchor}
        ElementTree.SubElement(svg, "text", place).text = shown

    def box(x: float, y: float, width: float, tall: float, fill: str, title: str = "") -> None:
        shape = {"x": x, "y": y, "width": width, "height": tall}
        rect = ElementTree.SubElement(svg, "rect", {k: f"{v:.2f}" for k, v in shape.items()})
        rect.set("fill", fill)
        ElementTree.SubElement(rect, "title").text = one_line(title)

    most = max(int(held.sum()) for held in counts.values())
    text(_LEFT, 20, f"Training samples of {len(counts)} clients, by class")
    for tick in sorted({round(most * quarter / 4) for quarter in range(5)}):
        box(_LEFT + _BARS * tick / most, _TOP - 6, 1, step * len(counts) + 6, "#ddd")
        text(_LEFT + _BARS * tick / most, _TOP - 10, f"{tick:,}", "middle")
    for row, (name, held) in enumerate(counts.items()):
        x, y = float(_LEFT), _TOP + row * step
        if row % -(-_LINE // step) == 0:
            text(_LEFT - 6, y + step / 2 + 3, name, "end", 18)
        for index in map(int, held.nonzero()[0]):
            width, title = _BARS * held[index] / most, f"{name}: {held[index]} {classes[index]}"
            box(x, y, width, step * 0.85, _colour(index, len(classes)), title)
            x += width
    for index, name in enumerate(classes[:_NAMED]):
        box(_LEFT + _BARS + 24, _TOP + index * _LINE, 12, 12, _colour(index, len(classes)))
        text(_LEFT + _BARS + 42, _TOP + index * _LINE + 11, name, most=22)
    if len(classes) > _NAMED:
        text(_LEFT + _BARS + 24, _TOP + _NAMED * _LINE + 11, f"and {len(classes) - _NAMED} more")
    return bytes(ElementTree.tostring(svg, "utf-8"))
