"""An objective of one's own. The server loads it too, so torch is imported only inside hooks."""

from pydantic import Field

from fedkeel.methods import About, LocalTraining, Objective


class Balanced(Objective):
    """Shifts each logit by its class's frequency on the client, which offsets label skew."""

    about = About(source="Fedkeel's examples", limits="classification only")
    overrides = ("loss",)

    strength: float = Field(default=1, ge=0, description="0 is plain cross-entropy.")

    def train(self, task: LocalTraining) -> None:
        counts = task.site.class_counts(len(task.recipe.model.classes))
        shift = self.strength * (counts + 1).log()
        for batch in task.steps():
            logits = batch.through(task.model)
            task.backward(task.site.loss(logits + shift, batch.target))
