"""Finds the image that a table's cell names, with or without its folders and its extension."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from fedkeel.errors import UserError
from fedkeel.names import name_key, whole
from fedkeel.tables.reader import Table
from fl_client.data import folders

_SAMPLE_CELLS = 2_000_000  # Enough of a table to tell which column names the images.


def _parts(path: str) -> list[str]:
    """Returns a path's folders and its file's name, without an image's extension."""
    *above, name = name_key(path).replace("\\", "/").split("/")
    return [*above, os.path.splitext(name)[0] if _has_extension(name) else whole(name)]


def _has_extension(name: str) -> bool:
    return name.lower().endswith(folders.image_extensions())


class ImageIndex:
    def __init__(self, images: Sequence[str]) -> None:
        self._by_stem: dict[str, list[str]] = {}
        for file in images:
            self._by_stem.setdefault(_parts(file)[-1], []).append(file)

    def named_by(self, cell: str) -> list[str]:
        """Returns the images that a cell fits best. It may hold a path from another machine."""
        wanted = _parts(cell)
        files = self._by_stem.get(wanted[-1], [])
        if len(files) < 2:
            return files

        def fit(file: str) -> tuple[int, bool]:
            pairs = zip(reversed(_parts(file)), reversed(wanted), strict=False)
            shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            return shared, cell.endswith(Path(file).name)

        best = max(map(fit, files))
        return [file for file in files if fit(file) == best]

    def column_in(self, table: Table) -> str | None:
        """Returns the column that names images, or None if the table is about something else."""
        header = table.header
        if any(_has_extension(name) and self.named_by(name) for name in header):
            raise UserError(f"{table.source} has no header; add a first row such as image,label")
        found: dict[int, dict[int, str]] = {}  # By column and line: the name that is there.
        for line, cells in itertools.islice(table.whole_rows(), _SAMPLE_CELLS // (len(header) + 1)):
            for at, (name, cell) in enumerate(zip(header, cells, strict=False)):
                is_row_number = not name or name.startswith(("Unnamed: ", "__index_level_"))
                if _parts(cell)[-1] in self._by_stem and (
                    _has_extension(cell) or not is_row_number
                ):
                    found.setdefault(at, {})[line] = cell
        ranks = {
            at: (any(map(_has_extension, cells.values())), len(set(cells.values())))
            for at, cells in found.items()
        }
        best = [at for at in found if ranks[at] == max(ranks.values())]
        for other in best[1:]:
            stems = ([_parts(cell)[-1] for cell in found[at].values()] for at in (best[0], other))
            if next(stems) != next(stems):
                raise UserError(
                    f"both {header[best[0]]!r} and {header[other]!r} in {table.source} name "
                    "images; keep one of those columns"
                )
        # Of a name and a path, the path says more.
        return header[max(best, key=lambda at: sum(map(len, found[at].values())))] if best else None
