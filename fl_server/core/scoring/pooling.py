"""Pooling clients' scores into the score of all their samples together."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fedkeel.protocol import regression
from fedkeel.protocol.tasks import LOSS, MAX_METRICS, NOT_A_MEAN, Score
from fl_server.core.records import Scores, Task

CLIENT_MEAN = "_client_mean"  # Ends the name of a metric that cannot be pooled.
MASKED = ""  # Stands for the clients of a masked sum together. No client has this name.


def pooled(
    by_client: Mapping[str, Score],
    missed: int,
    counted: Scores | None = None,
    label_std: float | None = None,
) -> Scores:
    """Returns one split's scores. `missed` is the samples of the clients that gave no score.

    `counted` holds what was computed from the clients' class counts, if they sent any.
    """
    scores, each = counted or Scores(), [*by_client.values()]
    scores.samples = sum(score.samples for score in each)
    scores.held = scores.samples + missed
    means = _pooled_metrics(each, MASKED not in by_client and len(each) == 1)
    scores.metrics = regression.finished(means, label_std) | scores.metrics
    for client, (samples, loss, totals, *_) in by_client.items():
        if client == MASKED:
            continue
        scores.client_samples[client] = samples
        if loss is not None:
            scores.client_losses[client] = loss
        means = {name: totals[name] / samples for name in sorted(totals)}
        if metrics := regression.finished(means, label_std) | scores.client_metrics.get(client, {}):
            scores.client_metrics[client] = metrics
    with_targets = [score for score in each if score.counts.get(LOSS) != 0]
    losses = [score.loss * score.samples for score in with_targets if score.loss is not None]
    if with_targets and len(losses) == len(with_targets):
        scores.loss = _mean(LOSS, with_targets, losses)
    return scores


def mean_loss(updates: Sequence[Task]) -> float | None:
    """Returns the mean training loss, by samples, of the updates that came with one."""
    given = [task for task in updates if task.has_loss]
    samples = sum(task.samples for task in given)
    return sum(task.loss * task.samples for task in given) / samples if given else None


def mean_reports(updates: Sequence[Task]) -> dict[str, float]:
    """Returns the mean, by samples, of each figure that apps' training loops reported."""
    names = Counter(name for task in updates for name in sorted(task.totals))
    means = {}
    for name, _ in names.most_common(MAX_METRICS):
        reporting = [task for task in updates if name in task.totals]
        total = sum(task.totals[name] * task.samples for task in reporting)
        means[name] = total / sum(task.samples for task in reporting)
    return means


def _pooled_metrics(scores: Sequence[Score], is_one_client: bool) -> dict[str, float]:
    """Returns the most often reported metrics, each pooled over the clients that report it."""
    names = Counter(name for score in scores for name in sorted(score.totals))
    metrics = {}
    for name, _ in names.most_common(MAX_METRICS):
        reporting = [score for score in scores if name in score.totals]
        mean = _mean(name, reporting, [score.totals[name] for score in reporting])
        poolable = all(score.counts.get(name) != NOT_A_MEAN for score in reporting)
        is_exact = poolable or is_one_client
        metrics[name if is_exact else name + CLIENT_MEAN] = mean
    return metrics


def _mean(name: str, scores: Sequence[Score], totals: Sequence[float]) -> float:
    """Returns a mean weighted by the clients' counts or, unless all gave one, by their samples."""
    counts = [score.counts.get(name, NOT_A_MEAN) for score in scores]
    if NOT_A_MEAN in counts or not any(counts):
        return sum(totals) / sum(score.samples for score in scores)
    parts = zip(totals, counts, scores, strict=True)
    return sum(total * (count / score.samples) for total, count, score in parts) / sum(counts)
