"""A frozen tensor that each client builds for itself, and that some build otherwise."""

from dataclasses import replace

import numpy as np

from fedkeel.tensors.bundles import Spec
from fedkeel.tensors.manifest import Entry, Role, tensor_digest
from tests.simulation.oracle import Broken

NAME = "base"


def built_by(world, client):
    return {NAME: np.array([world.scenario.frozen[client]], np.float32)}


def manifest_of(world, client):
    if not world.scenario.frozen:
        return world.manifest
    entries = world.manifest.entries | {NAME: Entry(Spec(NAME, "F32", (1,)), Role.CONSTANT)}
    digests = {NAME: tensor_digest(built_by(world, client)[NAME])}
    return replace(world.manifest, entries=entries, built=digests)


def without_supplied(world, client, bundles):
    """Checks that a client is given the run's tensor exactly if it builds another, and drops it."""
    if not (world.scenario.frozen and bundles):
        return bundles
    differs = manifest_of(world, client).built != world.server.disk.manifest.built
    if differs != (bundles[0] in world.supplied):
        raise Broken(4, f"{client} builds {built_by(world, client)}, and is given {bundles}")
    return bundles[differs:]
