"""A client process's Prometheus metrics, summed over the clients that it hosts."""

from fedkeel.monitoring import Registry


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = Registry("fedkeel_client")
        counter, gauge, histogram = registry.counter, registry.gauge, registry.histogram
        self.round = gauge("round", "The round that the client last trained for.")
        self.phase = gauge("phase", "1 for the kind of task in hand; all 0 when idle.", "phase")
        self.phase_seconds = histogram(
            "phase_duration_seconds", "Time spent computing a task.", "phase"
        )
        self.tasks = counter(
            "tasks_total", "Tasks, by how the client's part ended.", "kind", "outcome"
        )
        self.samples = counter("samples_total", "Samples put through the model.", "phase")
        self.bytes = counter("transfer_bytes_total", "Bytes of tensors and moments.", "direction")
        self.retries = counter("retries_total", "Calls that failed and were repeated.")
        self.loss = gauge("training_loss", "Mean loss of the last training task.")
        self.accuracy = gauge(
            "accuracy_ratio", "Accuracy of the last evaluation task, from 0 to 1."
        )
        for unknown in (self.loss, self.accuracy):
            unknown.set(float("nan"))
        for direction in ("sent", "received"):
            self.bytes.labels(direction)
