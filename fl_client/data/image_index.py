"""Finds the image that a table's cell names, with or without its folders and its extension."""

import itertools
import os
from functools import lru_cache
from pathlib import Path

from fedkeel.errors import UserError
from fedkeel.names import name_key, whole
from fedkeel.tables.reader import Table
from fl_client.data import folders, splits
from fl_client.data.splits import Mark

_SAMPLE_CELLS = 2_000_000  # Enough of a table to tell which column names the images.


def _parts(path: str) -> list[str]:
    """Returns a path's folders and its file's name, without an image's extension."""
    *above, name = name_key(path).replace("\\", "/").split("/")
    return [*above, os.path.splitext(name)[0] if _has_extension(name) else whole(name)]


def _has_extension(name: str) -> bool:
    return name.lower().endswith(folders.image_extensions())


def shared_parts(cell: str, file: str) -> int:
    """Counts the names in which two paths agree, from their ends."""
    pairs = zip(reversed(_parts(file)), reversed(_parts(cell)), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def differs(cell: str, file: str) -> bool:
    """Returns whether a cell has a folder that is not the file's."""
    return shared_parts(cell, file) < len([p for p in _parts(cell) if p not in ("", ".", "..")])


_folder_named = lru_cache(1024)(splits.named)


class ImageIndex:
    """The images below one folder."""

    def __init__(self, root: Path) -> None:
        self.images = folders.images_below(root)
        parents = {parent: Path(parent) for parent in map(os.path.dirname, self.images)}
        marks = splits.path_marks(root, parents.values())
        self._marks = {parent: marks[path] for parent, path in parents.items()}
        self._by_stem: dict[str, list[str]] = {}
        for file in self.images:
            self._by_stem.setdefault(_parts(file)[-1], []).append(file)
        # The splits whose folders number their images anew, so that a name alone says too little.
        self._reusing: set[str | None] = set()
        for files in self._by_stem.values():
            if len(files) > 1 and len(found := set(map(self.folder_split, files))) > 1:
                self._reusing |= found

    def folder_marks(self, file: str) -> list[Mark]:
        return self._marks[os.path.dirname(file)]

    def folder_split(self, file: str) -> str | None:
        return splits.certain(self.folder_marks(file))

    def named_by(self, cell: str, split: str | None = None) -> list[str]:
        """Returns the images that a cell fits best. It may hold a path from another machine.

        A namesake in another split's folder is not among them. `split` is that of the cell's row.
        """
        *above, stem = _parts(cell)
        files = self._by_stem.get(stem, [])
        own = next(filter(None, map(_folder_named, reversed(above[-2:]))), None)
        if wanted := own or (split if split in self._reusing else None):
            files = [
                file
                for file in files
                if self.folder_split(file) in (wanted, None) or (own and not differs(cell, file))
            ]
        if len(files) < 2:
            return files
        fits = [(shared_parts(cell, file), cell.endswith(Path(file).name)) for file in files]
        best = max(fits)
        return [file for file, fit in zip(files, fits, strict=True) if fit == best]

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
