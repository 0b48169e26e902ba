"""Points out settings that are known to do worse than others. docs/choosing.md has the evidence."""

from collections.abc import Iterator

from fedkeel.settings.config import Config


def advice(config: Config, is_pretrained: bool) -> Iterator[str]:
    """Yields a line for each better choice. `is_pretrained`: its hybrid layers came trained."""
    rules = config.round
    if rules.in_flight and rules.in_flight >= rules.clients:
        yield from _for_stale_updates(config)
    if is_pretrained:
        yield from _for_a_pretrained_model(config)
    by_the_batch = config.method.norm in ("bn", "fedbn", "silobn")
    if config.model.weights and by_the_batch and config.training.batch_size <= 4:
        yield 'advice: batch norm on so few samples harms a pretrained model; use the norm "hbn"'


def _for_stale_updates(config: Config) -> Iterator[str]:
    keeps_momentum = config.rule.has_momentum and config.method.rule != "muon"
    if "fedacg" in config.chosen or keeps_momentum:
        yield (
            "advice: with this round.in_flight nearly every update is stale, and a momentum on "
            "the server makes that worse; leave the objective and the rule unset"
        )
    elif not config.tempers_stale_updates:
        yield "advice: with this round.in_flight most updates are stale; set round.temper_stale"


def _for_a_pretrained_model(config: Config) -> Iterator[str]:
    if (getattr(config.norm, "first_share", None) or 0) >= 0.5:
        yield "advice: so large a batch share harms a pretrained model; set first_share = 0.01"
