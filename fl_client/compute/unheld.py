"""Builds an app's model as the runs and exports that Fedkeel 0.1 stored have it.

That release trained, and converted, even the batch norm that a model holds in eval mode. No setting
says so, and the server cannot tell which layers a model holds. Only a comparison of the model's
tensors with the stored ones shows it, so a model that does not fit those is tried this way too.
"""

from dataclasses import replace

from torch import nn

from fedkeel.app import App, Setup

_MARK = "_fedkeel_unheld"


def unheld(app: App) -> App:
    """Returns the app with a model that holds no layer."""
    if (build := app.model) is None:
        return app

    def model(setup: Setup) -> nn.Module:
        built = build(setup)
        setattr(built, _MARK, True)
        return built

    return replace(app, model=model)


def is_unheld(model: nn.Module) -> bool:
    return any(hasattr(layer, _MARK) for layer in model.modules())
