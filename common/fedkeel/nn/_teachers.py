"""Finding a teacher: a copy of part of the model, which follows it without a gradient.

A teacher takes its student's parameters and buffers by name or by position, so the two must keep
the same layers. It also needs running statistics at every step, which only batch norm keeps.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

_CHAINS = (nn.Sequential, nn.ModuleList)  # Their members are layers in a row, not alternatives.


def teachers(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yields each teacher that has batch norm, with its student. The model is in train mode."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    by_form = defaultdict(list)
    for module in parents:
        if not isinstance(module, BatchNorm) and all_batch_norms(module):
            by_form[tuple((n, p.shape) for n, p in module.named_parameters())].append(module)
    for alike in by_form.values():
        followers = [module for module in alike if _takes_no_gradient(module, parents[module])]
        for teacher in followers:
            for student in (module for module in alike if module not in followers):
                parent = parents[teacher]
                are_siblings = parent is parents[student]
                if are_siblings and isinstance(parent, _CHAINS):
                    continue
                # One that was built apart has no statistics yet, unlike a pretrained model.
                if _is_copy(teacher, student) or (are_siblings and _is_untrained(teacher)):
                    yield teacher, student


def all_batch_norms(module: nn.Module) -> list[BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, BatchNorm)]


def _takes_no_gradient(module: nn.Module, parent: nn.Module) -> bool:
    is_frozen = not any(parameter.requires_grad for parameter in module.parameters())
    # PyTorch's AveragedModel and timm's ModelEma leave their copy's parameters unfrozen.
    is_average = any(word in type(parent).__name__ for word in ("AveragedModel", "ModelEma"))
    return is_frozen or is_average or (parent.training and not module.training)


def _is_copy(one: nn.Module, other: nn.Module) -> bool:
    pairs = list(zip(one.parameters(), other.parameters(), strict=True))
    has_weights = any(ours.dim() > 1 for ours, _ in pairs)
    return has_weights and all(ours is not theirs and ours.equal(theirs) for ours, theirs in pairs)


def _is_untrained(module: nn.Module) -> bool:
    means = [layer.running_mean for layer in all_batch_norms(module)]
    return not any(mean is not None and mean.any() for mean in means)
