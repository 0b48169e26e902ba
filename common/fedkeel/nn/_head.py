"""A model's head: the linear layer that it registers last."""

from torch import nn

from fedkeel.errors import UserError


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}


def head_name(model: nn.Module) -> str:
    if layers := linear_layers(model):
        return [*layers][-1]
    raise UserError(
        "this method needs a model that ends in a linear layer, and this one has none; "
        'use method.norm = "hbn" and method.objective = "plain"'
    )


def head_of(model: nn.Module) -> nn.Linear:
    return linear_layers(model)[head_name(model)]


def untied_head(model: nn.Module) -> nn.Linear:
    """For a method that treats the head otherwise than the body."""
    head = head_of(model)
    if sum(p is head.weight for _, p in model.named_parameters(remove_duplicate=False)) > 1:
        raise UserError(
            "this objective needs a head of its own, and the model's shares its weight; "
            'untie it, or use method.objective = "plain"'
        )
    return head
