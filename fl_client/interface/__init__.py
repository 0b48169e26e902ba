"""What the `fedkeel` command may ask of the client. It imports nothing else of `fl_client`.

- This module loads a user's app, and reports errors in its code.
- `stored` reads a client's state folder, and `site` what its owner decides and looks up there.
- `sending` gathers an app's source.
- `data` reads a data folder, and `survey` takes the model's missing settings from several.
- `gpus` counts the GPUs that clients would use.
- `hosting` runs many clients in one process.
- `trees` scores and runs trees.
- `models` builds, scores and runs a trained model.
- `fitting` fits a finished model to a site.
- `trial` does one client's tasks without a server, for `fedkeel check`.

Only `gpus` and the last three import torch.
"""

from fl_client.apps import load_app, running, source_digest
from fl_client.libraries import FEDKEEL, is_library
from fl_client.sources import imports, own_files

__all__ = ["FEDKEEL", "imports", "is_library", "load_app", "own_files", "running", "source_digest"]
