"""The masked forms of a run's updates and moments. A client and the server must agree on them."""

from fedkeel.methods.norms.fbn import Fbn
from fedkeel.privacy import additive
from fedkeel.privacy.encoding import MomentsCode, Noised, UpdateCode
from fedkeel.settings.config import Recipe
from fedkeel.tensors.bundles import Arrays
from fedkeel.tensors.manifest import Manifest


def update_code(recipe: Recipe, manifest: Manifest, version: int, size: int) -> UpdateCode:
    """Returns the form of a version's updates, in a sum of `size` members."""
    channels = {
        name: additive.summing_of(method, name)
        for method in (recipe.norm, recipe.objective)
        for name in method.sends(manifest, version)
    }
    changes = additive.changes_under(recipe.objective)
    assert changes
    counts_values = isinstance(recipe.norm, Fbn) and recipe.norm.form != "hbn-repo"
    noised = None
    if recipe.privacy.level == "client":
        noised = Noised(recipe.privacy.clip, recipe.costs(1).update.noise, size)
    entries = recipe.update_entries(manifest, version)
    return UpdateCode(entries, changes, channels, not counts_values, noised)


def moments_code(recipe: Recipe, manifest: Manifest, model: Arrays, size: int) -> MomentsCode:
    """Returns the form of the moments that were measured on `model`."""
    noised = None
    if recipe.privacy.level == "client":
        noised = Noised(1, recipe.costs(1).moments.noise, size)
    return MomentsCode(recipe.norm, manifest, model, noised)
