"""Elements and colours."""

import colorsys
from collections.abc import Iterable
from xml.etree.ElementTree import Element

from fedkeel.command import one_line

_TEN = "4e79a7 f28e2b e15759 76b7b2 59a14f edc948 b07aa1 ff9da7 9c755f bab0ac"


def tag(name: str, content: str | Iterable[Element] = "", **attributes: str | float) -> Element:
    """An underscore in an attribute's name is a hyphen, or nothing at its end."""
    element = Element(name)
    for key, value in attributes.items():
        text = value if isinstance(value, str) else f"{value:.6g}"
        element.set(key.rstrip("_").replace("_", "-"), text)
    if isinstance(content, str):
        element.text = one_line(content)
    else:
        element.extend(content)
    return element


def colour(index: int, count: int = 0) -> str:
    if max(index + 1, count) <= 10:
        return f"#{_TEN.split()[index]}"
    rgb = colorsys.hls_to_rgb(index * 0.618 % 1, 0.42 + 0.12 * (index % 3), 0.55)
    return "#" + "".join(f"{round(255 * part):02x}" for part in rgb)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
