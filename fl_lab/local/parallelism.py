"""How many client processes a run starts on one machine, and how many cells a sweep runs."""

from fedkeel.process.machine import cores, may_use_gpu
from fedkeel.settings.config import Config
from fl_client.interface.gpus import count_gpus
from fl_lab.local.plan import Plan

_LONG_ROUND = 500  # Training steps, summed over the cohort.
_LIGHT_ON_A_GPU = 4  # Each process takes several hundred MB of the GPU before it has a model.


def _is_light(config: Config) -> bool:
    return bool(config.model.built_in and config.model.built_in.light)


def usable_gpus(device: str) -> int:
    """Returns how many GPUs --device stands for. Raises a UserError if it cannot be used."""
    if device == "auto" and not may_use_gpu():  # Importing torch would take seconds.
        return 0
    return count_gpus(device)


def processes_for_a_gpu(config: Config) -> int:
    """Each process holds a copy of the model, and a second copy of a large one may not fit."""
    return _LIGHT_ON_A_GPU if _is_light(config) else 1


def client_processes(plan: Plan, cpus: int, gpus: int) -> int:
    """Returns how many client processes to start."""
    wanted = plan.config.simulation.processes or _usual_processes(plan, cpus, gpus)
    return min(wanted, len(plan.shares))


def _usual_processes(plan: Plan, cpus: int, gpus: int) -> int:
    """Returns one for each core, as a rule.

    A cohort falls unevenly on the processes, so a long round leaves a core idle for a quarter
    of its time. With twice as many processes, the operating system evens the work out.
    """
    config, cohort = plan.config, plan.config.round.cohort
    if gpus:
        return min(cpus, cohort, gpus * processes_for_a_gpu(config))
    samples = sum(len(share.train) for share in plan.shares) / len(plan.shares)
    steps = config.training.steps or samples / config.training.batch_size
    long_round = cohort * steps >= _LONG_ROUND
    many_clients_per_core = 1 < cpus <= cohort / 4
    if _is_light(config) and long_round and many_clients_per_core:
        return 2 * cpus
    return min(cpus, cohort)


def cells_at_a_time(cpus_each: int, gpus: int) -> int:
    """Returns how many cells fit, so that no core and no GPU has two client processes."""
    return max(min(cores(), gpus or cores()) // cpus_each, 1)
