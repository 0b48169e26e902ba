"""What one cell can mean, as spreadsheets in any country save numbers and gaps."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np

from fedkeel.tables.formats import Exact

POINT, COMMA = "point", "comma"
LARGEST = float(np.finfo(np.float32).max)
PLAIN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")

_TRUTH = {"true": 1.0, "false": 0.0}
_GAPS = {"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n"}
# These mark a gap only in a numeric column. Elsewhere they can be categories: "none, mild, severe".
_GAPS_AMONG_NUMBERS = _GAPS | {"none", "missing", "unknown", ".", "-", "--", "\u2013", "\u2014"}
# Such as 12%, 5 mg, <0.01, 1e99, pH 7.4, 2020-01-31 or 12:30; but not 1st, 30-39, 60+ or ward 3.
_QUANTITY = re.compile(
    r"[^\w]{0,3}\d[\d.,'\u2019\s]*(e[-+]?\d+)?(?!st|nd|rd|th|\+)\D{0,6}|\d+([-/.]\w+[-/.]|:)\d.*|"
    r"[^\W\d]{2,3}\.?\s+-?[\d.,'\u2019\s]*\d[.,]\d+"
)

_SYMBOL = r"[^\w\s.,+-]"  # It must then prove to be a currency's.
_CODES = ("USD", "EUR", "CHF", "GBP", "JPY", "CNY", "INR")
_CODE = "|".join(_CODES)
_NO_MONEY = re.compile(rf"({_CODE}|{_SYMBOL})\s*-|-\s*({_CODE}|{_SYMBOL})")  # As accounts show 0.
_PARTS = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<before>{_CODE}|[A-Z]{{0,2}}{_SYMBOL})\s*(?P<inner>-?))?"
    rf"(?P<digits>[0-9.,](?:[0-9.,'\u2019\s]*[0-9.,])?)(?P<exponent>[eE][-+]?[0-9]+)?"
    rf"\s*(?P<after>{_CODE}|{_SYMBOL})?"
)


def _digits(decimal: str, thousands: str) -> re.Pattern[str]:
    """Matches digits in groups of three, or in India's groups of two and then three."""
    mark = rf"[{thousands}'\u2019\s]"
    threes = rf"[1-9][0-9]{{0,2}}(?P<mark>{mark})[0-9]{{3}}(?:(?P=mark)[0-9]{{3}})*"
    twos = r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if thousands == "," else ""
    return re.compile(rf"(?P<whole>[0-9]*|{threes}{twos})(?:[{decimal}](?P<fraction>[0-9]*))?")


_DIGITS = {POINT: _digits(".", ","), COMMA: _digits(",", ".")}


class Number(NamedTuple):
    """A cell that holds a number."""

    values: dict[str, float]  # Its value under each decimal mark with which it can be read.
    currency: str = ""

    @property
    def mark(self) -> str | None:
        """The decimal mark that the cell proves, if it can be read with only one."""
        return next(iter(self.values)) if len(self.values) == 1 else None

    @property
    def is_ambiguous(self) -> bool:
        """Whether it has two values, as 1.204 has."""
        return len(set(self.values.values())) > 1


def is_gap(text: str, among_numbers: bool = False) -> bool:
    """Returns whether a cell marks a missing value. `among_numbers` says the column is numeric."""
    return text.lower() in (_GAPS_AMONG_NUMBERS if among_numbers else _GAPS)


def is_quantity(text: str) -> bool:
    """Returns whether a cell that is no number looks like one with a unit, or like a date."""
    return bool(_QUANTITY.fullmatch(text.lower()))


def read_number(text: str) -> Number | None:
    """Returns what a cell can mean if it is true, false or a number that fits float32."""
    is_bare = isinstance(text, Exact) or text.isdigit()
    value = float(text) if is_bare and PLAIN.fullmatch(text) else _TRUTH.get(text.lower())
    number = _written(text) if value is None else Number({POINT: value, COMMA: value})
    return number if number and max(map(abs, number.values.values())) <= LARGEST else None


def _is_currency(text: str) -> bool:
    return text in _CODES or unicodedata.category(text[-1]) == "Sc"


def _written(text: str) -> Number | None:
    if (zero := _NO_MONEY.fullmatch(text)) and _is_currency(currency := zero[1] or zero[2]):
        return Number({POINT: 0, COMMA: 0}, currency)
    in_brackets = text.startswith("(") and text.endswith(")")  # As accounts show a loss.
    parts = _PARTS.fullmatch((text[1:-1] if in_brackets else text).replace("\u2212", "-"))
    if parts is None or (parts["before"] and parts["after"]):
        return None
    currency = parts["before"] or parts["after"] or ""
    sign = parts["sign"] + (parts["inner"] or "") + "-" * in_brackets
    if len(sign) > 1 or (currency and not _is_currency(currency)):
        return None
    if in_brackets and not (currency or "." in text):  # It may be a footnote, or a pair.
        return None
    values = {}
    for mark, pattern in _DIGITS.items():
        digits = pattern.fullmatch(parts["digits"])
        if digits is None or (digits["mark"] and parts["exponent"]):
            continue
        whole, fraction = re.sub("[^0-9]", "", digits["whole"]), digits["fraction"] or ""
        if whole or fraction:
            values[mark] = float(f"{sign}{whole}.{fraction}{parts['exponent'] or ''}")
    return Number(values, currency) if values else None
