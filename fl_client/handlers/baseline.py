"""The task that trains alone, and tells the site whether federating did better."""

import structlog

from fedkeel.aggregators.baselines import LOSS, Compared
from fedkeel.aggregators.scores import metrics_of
from fedkeel.process.disk import write_json
from fedkeel.protocol.tasks import FIRST, Score
from fl_client.counter import Counter
from fl_client.handlers.base import Computed, Handler
from fl_client.job import Job
from fl_client.metrics import Metrics
from fl_client.state_folder import BASELINE, StateFolder

log = structlog.get_logger()

FORMAT = 1


class CompareWithAlone(Handler):
    def compute(self, job: Job) -> Computed:
        first = {n.removeprefix(FIRST): a for n, a in job.shared.items() if n.startswith(FIRST)}
        last = {name: array for name, array in job.shared.items() if not name.startswith(FIRST)}
        job = job._replace(validation=None)
        federated = self._score_served(job._replace(shared=last))
        alone = self._train_alone(job._replace(shared=first, salt=0))
        return Computed(Compared(self._figures(alone), self._figures(federated)), len(job.train))

    def _score_served(self, job: Job) -> Score:
        if isinstance(self.trainer, Counter):
            return self.trainer.evaluate(job)
        from fl_client.compute.fitting import score_if_fitted  # It loads PyTorch.

        return score_if_fitted(self.trainer, job) or self.trainer.evaluate(job)

    def _train_alone(self, job: Job) -> Score:
        if isinstance(self.trainer, Counter):
            return self.trainer.train_alone(job, self.task.size)
        from fl_client.compute.alone import train_alone  # It loads PyTorch.

        return train_alone(self.trainer, job, self.task.size)

    def _figures(self, score: Score) -> dict[str, float]:
        figures = metrics_of(score, self.trainer.recipe)
        return figures | ({} if score.loss is None else {LOSS: score.loss})

    def report(
        self, job: Job, computed: Computed, seconds: float, metrics: Metrics, folder: StateFolder
    ) -> None:
        compared = computed.value
        shown = {
            side: {name: round(value, 4) for name, value in figures.items()}
            for side, figures in compared._asdict().items()
        }
        event = "federating did better" if compared.has_gained else "federating did no better"
        log.info(f"{event} than training alone", client=job.client, **shown)
        content = {"federation": folder.federation, "round": job.version, **compared._asdict()}
        write_json(folder.top / BASELINE, FORMAT, content, mode=0o600)
