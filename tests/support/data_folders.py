"""Writes small data folders, and reads them as a local run and as a device would."""

import numpy as np
import torch
from PIL import Image

from fedkeel import App
from fedkeel.settings.config import Config, Recipe
from fl_client import data
from fl_client.data.decoding import ImageCache
from fl_client.interface.survey import survey

TABLE = {"name": "mlp", "label": "y"}
IMAGES = {"name": "app", "image_size": 8, "mean": [0.0] * 3, "std": [1.0] * 3}


def write(root, files):
    """Writes each file: text, a frame, or for a number an image of that grey."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif isinstance(content, int):
            Image.new("RGB", (8, 8), (content,) * 3).save(path)
        else:
            saves = {".csv": content.to_csv, ".xlsx": content.to_excel}
            saves.get(path.suffix, content.to_parquet)(path)
    return root


def surveyed(places, model, app=None, validation=None):
    """Returns the model's settings and each place's splits, which a device must read alike."""
    app = app or App()
    given = Config(model=model, evaluation={"validation": validation})
    config, found = survey(given, app, places)
    sent = Recipe.model_validate_json(config.recipe_json())
    sent = sent.model_copy(update={"evaluation": config.evaluation})
    for place in places:
        on_device = data.read(place, sent, app, ImageCache.for_model(sent.model))
        assert [s.fingerprint() for s in on_device] == [s.fingerprint() for s in found[place]]
    return config.model, [found[place] for place in places]


def tensors(split):
    batches = [*split.batches(np.arange(len(split)), 64, None)]
    return [torch.cat(part) for part in zip(*batches, strict=True)]


def greys(split, classes=None):
    """Returns each image's grey, with the name of its class or its measurement."""
    if not split:
        return {}
    inputs, targets = tensors(split)
    labels = [classes[target] if classes else target for target in targets.tolist()]
    return dict(zip((inputs[:, 0, 0, 0] * 255).round().int().tolist(), labels, strict=True))
