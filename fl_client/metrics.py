"""A client process's Prometheus metrics, summed over the clients that it hosts."""

from collections.abc import Callable

import psutil

from fedkeel.process.monitoring import Registry
from fedkeel.protocol.vitals import Vitals


class Metrics:
    def __init__(self) -> None:
        self.pace, self.reconnects = 0.0, 0
        self.gpu_memory: Callable[[], float] = float
        self._process = psutil.Process()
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
        self._reconnects = counter("reconnects_total", "Times that a lost server was found again.")
        self.loss = gauge("training_loss", "Mean loss of the last training task.")
        self.accuracy = gauge(
            "accuracy_ratio", "Accuracy of the last evaluation task, from 0 to 1."
        )
        pace = gauge("samples_per_second", "The pace of the last training task.")
        pace.set_function(lambda: self.pace or float("nan"))
        for unknown in (self.loss, self.accuracy):
            unknown.set(float("nan"))
        for direction in ("sent", "received"):
            self.bytes.labels(direction)

    def watch_gpu(self, readings: dict[str, Callable[[], float]]) -> None:
        texts = {"memory_bytes": "GPU memory held.", "utilisation_ratio": "How busy the GPU is."}
        if readings:
            self.gpu_memory = readings["memory_bytes"]
            for name, read in readings.items():
                self.registry.gauge(f"gpu_{name}", texts[name]).set_function(read)

    def reconnected(self) -> None:
        self.reconnects += 1
        self._reconnects.inc()

    def vitals(self) -> Vitals:
        return Vitals(
            self.pace, self._process.memory_info().rss, self.gpu_memory(), self.reconnects
        )
