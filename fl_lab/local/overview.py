"""What a local run has taken from its data, for its user to see before the first round."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedkeel.settings.model import Model
from fl_client.interface.data import notes_beside_clients
from fl_lab.local.plan import Plan
from fl_lab.local.shares import Share

_MOST_NAMES, _MOST_SITES, _MOST_NOTES = 100, 200, 30
_WIDTH = 100


def overview(plan: Plan) -> Iterator[str]:
    """Yields the splits, the classes or the label, the features, the sites and what is unused."""
    for line in (_splits(plan), *_model(plan.config.model), _sites(plan.shares), *_unused(plan)):
        # Spaces within an item are written as \0, so that lines break only between items.
        wrapped = textwrap.fill(line, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        yield wrapped.replace("\0", " ")


def _counts(share: Share) -> tuple[int, int, int]:
    return len(share.train), len(share.validation), len(share.test)


def _splits(plan: Plan) -> str:
    train, validation, test = map(sum, zip(*map(_counts, plan.shares), strict=True))
    for_validation = f", {validation} validation" if validation else ""
    held_out = " (held out of the training data)" if plan.config.simulation.holdout else ""
    return f"Samples: {train} training{for_validation} and {test} test{held_out}"


def _model(model: Model) -> Iterator[str]:
    if model.is_regression:
        yield f"Label: {model.label or 'the target'}, a measurement to predict"
    elif model.classes:
        of_label = f" of {model.label}" if model.label else ""
        yield f"{len(model.classes)} classes{of_label}: {_listed(model.classes, _MOST_NAMES)}"
    if features := model.features:
        described = [
            f"{name} ({_listed(categories, 10)})" if categories else name
            for name, categories in zip(features, model.categories_by_feature, strict=True)
        ]
        yield f"{len(features)} features: {_listed(described, _MOST_NAMES)}"
    if isinstance(model.pixel_range, list):
        yield "Deep images run from {} to {}".format(*model.pixel_range)


def _sites(shares: Sequence[Share]) -> str:
    if any(share.validation for share in shares):
        splits, shown = "training/validation/test", [0, 1, 2]
    else:
        splits, shown = "training/test", [0, 2]
    each = [f"{s.name} {'/'.join(str(_counts(s)[at]) for at in shown)}" for s in shares]
    return f"Sites, with their {splits} samples: {_listed(each, _MOST_SITES)}"


def _unused(plan: Plan) -> Iterator[str]:
    """Yields what the readers passed over, such as files and columns."""
    simulation = plan.config.simulation
    by_folder = simulation.partition == "folders"
    notes = [
        f"{folder.name}: {note}" if by_folder else note
        for folder, whole in plan.datasets.items()
        for note in whole.notes
    ]
    if by_folder and simulation.data:
        notes += notes_beside_clients(Path(simulation.data))
    for note in notes[:_MOST_NOTES]:
        yield f"note: {note if note.isprintable() else ascii(note)}"
    if len(notes) > _MOST_NOTES:
        yield f"note: and {len(notes) - _MOST_NOTES} more; `fedkeel check` gives those of a site"


def _listed(items: Sequence[str], most: int) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    printable = (
        item if item.replace("\0", "").isprintable() else ascii(item) for item in items[:most]
    )
    return ", ".join(item.replace(" ", "\0") for item in printable) + more
