"""Tells the columns that only number or name a row from those that describe it.

An identifier often gives the label away, since cases and controls are enrolled apart. A column is
left out if its name is certain to be one's. If only its values suggest so, the user is asked.
"""

import re
from dataclasses import dataclass, field

from fedkeel.names import words

_THINGS = (
    "patient|pat|pt|subject|subj|participant|person|case|record|row|line|sample|specimen|"
    "observation|obs|customer|client|user|member|passenger|employee|student|respondent|account|"
    "encounter|visit|admission|hadm|stay|study|image|order|transaction|serial|s|sl|sr"
)
_CERTAIN = re.compile(
    r"unnamed \d+( level \d+)?|level 0|index level \d+|idx|rowid|rownames?|mrn|(.* )?(uuid|guid)|"
    rf"(unique )?(id|uid|identifier)( (number|no|nr|num))?|id ({_THINGS})|"
    rf"({_THINGS}) ?(id|uid|identifier|key|code ?number)|"
    r"(row|patient|subject|participant|record|serial|account|case|s|sl|sr) ?"
    r"(number|num|no|nr|index|names?)"
)
_LIKELY = re.compile(r"(.* )?(id|uid|identifier)|id .*")
# These are identifiers if they hold whole numbers that never repeat.
_POSSIBLE = re.compile(
    rf"|(.* )?(number|num|no|nr|code|key|index|ref)|({_THINGS})|[a-z]{{1,4}}id|.*(nummer|numero)"
)
_KEPT = 2000  # Of each file's first values.
_FEW_ROWS = 10
# Random whole numbers that should repeat this often fail to do so once in 20,000 columns.
_EXPECTED_REPEATS = 10


def is_named_as_one(column: str) -> bool:
    return bool(_CERTAIN.fullmatch(" ".join(words(column))))


@dataclass
class Repeats:
    """Watches whether a column holds a different whole number in each row of each file."""

    are_absent: bool = True
    rows: int = 0
    _expected: float = 0  # How many repeats random numbers of the same spread would have had.
    _in_file: set[int] = field(default_factory=set)

    def see(self, text: str) -> None:
        if len(self._in_file) < _KEPT:
            is_whole = re.fullmatch(r"[0-9]{1,30}(\.0)?", text)
            value = int(text.removesuffix(".0")) if is_whole else None
            if value is None or value in self._in_file:
                self.are_absent = False
            else:
                self._in_file.add(value)

    def end_file(self) -> None:
        if count := len(self._in_file):
            self.rows += count
            self._expected += (
                count * (count - 1) / 2 / (max(self._in_file) - min(self._in_file) + 1)
            )
            self._in_file.clear()

    def why_suspect(self, column: str) -> str | None:
        """Returns why the column may be an identifier, or None."""
        name = " ".join(words(column))
        if _LIKELY.fullmatch(name):
            return "is named like an identifier"
        is_named = self.rows >= _FEW_ROWS and _POSSIBLE.fullmatch(name)
        if self.are_absent and (is_named or self._expected > _EXPECTED_REPEATS):
            return "has another whole number in each row, as an identifier or a row number has"
        return None
