"""A collection whose answers stay on the devices, until enough have come to add them up in secret.

It gathers as any other does, so deadlines, over-selection and late answers work alike. But an
answer only says that a device holds its value. When the policy closes, a `MaskedSum` begins.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fedkeel.aggregators import AGGREGATORS, additive_for
from fedkeel.aggregators.base import Additive, Aggregator, Scope
from fedkeel.aggregators.masked import Holding
from fedkeel.privacy import shares
from fedkeel.protocol.tasks import MOMENTS, Kind, Masking
from fl_server.core.collection import Collected, Collection, Missed, Policy, Question
from fl_server.core.devices.participants import Participants
from fl_server.core.effects import Unmasking
from fl_server.core.masked_sum import Broken, MaskedSum
from fl_server.core.records import MOVES, WORKABLE, Client, Task


class MaskedCollection(Collection):
    def __init__(
        self,
        name: str,
        kinds: Sequence[str],
        policy: Policy,
        participants: Participants,
        among: Callable[[Client], bool],
        on_asked: Callable[[Task], None],
    ) -> None:
        fewest = participants.config.fewest_in_sum(is_split=AGGREGATORS[kinds[-1]].may_blur)
        policy = replace(policy, quorum=max(policy.quorum, fewest))
        super().__init__(name, kinds, policy, participants, among, on_asked)
        self._sum = MaskedSum(f"{name}/sum", kinds, policy, participants)
        self.names = name, self._sum.name

    def ask(self, question: Question | None, attempt: int = 0) -> None:
        record = self._sum.record
        is_open = record and question and question.version == record.version
        if not is_open and (record or self._sum.select(*MOVES)):
            self._sum.end()
        super().ask(question, attempt)

    def advance(self, recruits: bool = True) -> Collected | Missed | None:
        assert self.question
        if self._sum.record is None:
            if self.attempt >= self.policy.attempts:
                return Collected([])
            outcome = super().advance(recruits)
            if not isinstance(outcome, Collected):
                return outcome
            if gone := [task for task in self.answers() if not self._can_be_summed(task)]:
                for task in gone:
                    self.participants.withdraw(task)
                return self.advance(recruits)
            if (answers := self.count_answers()) < shares.FEWEST_MEMBERS:
                if any(self.population()):
                    why = f"only {answers} clients answered, and it needs {shares.FEWEST_MEMBERS}"
                    self.state.note_failure(f"a masked sum of {self.kinds[-1]}: {why}")
                return Collected([])
            self._sum.begin(self.question.version, self.answers())
        was_sent = self._sum.record and self._sum.record.step in (Kind.VALUES, Kind.REVEAL)
        match self._sum.advance():
            case Unmasking() as masked:
                return self._collected(masked)
            case Broken(why, is_final):
                self._sum.end()
                self.state.note_failure(f"a masked sum of {self.kinds[-1]}: {why}")
                if not is_final:
                    return self.advance(recruits)
                if self.policy.may_close_empty and not was_sent:
                    return Collected([])
                return self._miss(why)
        return None

    def _can_be_summed(self, task: Task) -> bool:
        """Its device must be there, and a late answer must hold what a fresh one does."""
        assert self.question
        participants = self.participants
        is_offline = self.policy.replaces and task.client not in participants.online
        if is_offline or participants.excuse_of(task.client):
            return False
        return task.version == self.question.version or self._form_at(
            task.version
        ) == self._form_at(self.question.version)

    def _form_at(self, version: int) -> object:
        assert self.state.manifest
        return self.config.update_entries(self.state.manifest, version)

    def _collected(self, masked: Unmasking) -> Collected:
        """Lists the survivors' answers, and those that led to them if they are in the sum too."""
        assert self.question
        held = [task for group in masked.groups for task in group.held]
        measured = {
            task.client
            for own in masked.groups
            for task, portion in zip(own.held, own.group.portions, strict=True)
            if MOMENTS in portion.parts and task.version == self.question.version
        }
        before = (t for kind in self.kinds[:-1] for t in self.answers(kind) if t.client in measured)
        return Collected(sorted([*before, *held], key=lambda task: task.client), masked)

    def _end_attempt(self) -> None:
        self._sum.end()
        super()._end_attempt()

    def restart_clock(self) -> None:
        self._sum.restart_clock()
        super().restart_clock()

    @property
    def awaits_unavailable(self) -> bool:
        return self._sum.record is None and super().awaits_unavailable

    @property
    def is_unaffordable(self) -> bool:
        return self._sum.record is None and super().is_unaffordable

    def waiting_for(self) -> list[str]:
        if self._sum.record is None:
            return super().waiting_for()
        return [task.client for task in self._sum.select(*WORKABLE)]

    def masking_for(self, task: Task) -> Masking:
        if task.collection == self._sum.name:
            return self._sum.masking_for(task)
        # After a restart, a task may be fetched before its program has asked the question again.
        question = self.question if task.kind == self.kinds[0] else None
        return Masking(self.kinds, question.reference if question else ())

    def aggregator_of(self, task: Task) -> Aggregator[Any, Any]:
        if task.collection == self._sum.name:
            return self._sum.aggregator_of(task)
        assert self.state.manifest
        scope = Scope(self.config, self.state.manifest, task.version, size=task.size)
        inner: Additive[Any, Any] = additive_for(task.kind, scope)
        return Holding(inner, self.kinds)
