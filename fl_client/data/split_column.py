"""Finds the column of a table that says which split each row is in."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from fedkeel.errors import UserError
from fedkeel.names import name_key, words
from fedkeel.tables.reader import Table
from fl_client.data import splits
from fl_client.data.splits import TEST, TRAIN, VALIDATION

_NAMES = {"split", "subset", "set", "partition", "fold", "usage", "dataset"}
_YES, _NO = {"1", "1.0", "true", "yes", "y"}, {"0", "0.0", "false", "no", "n"}
# What else a cell may call a split.
_OTHER_WORDS = {"dev": VALIDATION, "derivation": TRAIN, "development": TRAIN}
_MOST_VALUES = 12


class SplitColumn(NamedTuple):
    name: str
    splits: dict[str, str]  # The split that each of its values stands for.


def split_column(table: Table, taken: Collection[str]) -> SplitColumn | None:
    """Returns the column whose cells are train, test or val, or one such as `is_test`.

    The columns in `taken` have another use.
    """
    keys = set(map(name_key, taken))
    values: dict[int, set[str]] = {
        at: set() for at, name in enumerate(table.header) if name and name_key(name) not in keys
    }
    for _, cells in table.whole_rows():
        for at in [at for at in values if at < len(cells) and cells[at] not in values[at]]:
            values[at].add(cells[at])
            name = table.header[at]
            is_likely = _is_named(name) or _flagged(name) or _split_in(cells[at]) or not cells[at]
            if not is_likely or len(values[at]) > _MOST_VALUES:
                del values[at]
        if not values:
            return None
    found = [column for at in values if (column := _read(table, table.header[at], values[at]))]
    if len(found) > 1:
        raise UserError(
            f"{table.source} marks its splits in both {found[0].name!r} and {found[1].name!r}; "
            "keep one column, with train, val or test in each row"
        )
    return found[0] if found else None


def _split_in(cell: str) -> str | None:
    return _OTHER_WORDS.get(name_key(cell)) or splits.named(cell)


def _is_named(column: str) -> bool:
    return not _NAMES.isdisjoint(words(column))


def _flagged(column: str) -> str | None:
    """Returns "test" for `is_test`. A column called `is_valid` may mean anything."""
    with suppress(ValueError):
        first, rest = words(column)
        if first == "is" and rest != "valid":
            return splits.named(rest)
    return None


def _read(table: Table, name: str, values: set[str]) -> SplitColumn | None:
    if (flagged := _flagged(name)) and values and {text.lower() for text in values} <= _YES | _NO:
        other = TEST if flagged == TRAIN else TRAIN
        return SplitColumn(name, {t: flagged if t.lower() in _YES else other for t in values})
    found = {text: split for text in values if (split := _split_in(text))}
    kinds = set(found.values())
    if not (kinds if _is_named(name) else TRAIN in kinds and len(kinds) > 1):
        return None
    if strays := values - found.keys():
        raise UserError(
            f"{table.source}: {name!r} marks splits, but one row has {min(strays)!r:.60}; "
            "write train, val or test in each row"
        )
    return SplitColumn(name, found)
