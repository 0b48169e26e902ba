"""The real core, validation and aggregation, on a disk in memory. It may crash at any point."""

import hashlib
from copy import copy

from fedkeel.errors import Refusal
from fedkeel.protocol.tasks import Kind, Reply, Score
from fedkeel.tensors.bundles import Layout
from fedkeel.tensors.moments import Statistics
from fl_server.aggregation.jobs import Aggregation
from fl_server.api import score_validation, validation
from fl_server.api.privacy_validation import masked_layout
from fl_server.core.effects import Commit, Serve, Start
from fl_server.core.federation import Claim, Federation, inputs
from fl_server.core.records import Run, Snapshot
from tests.simulation.frozen import manifest_of
from tests.simulation.oracle import Broken


class Crash(Exception):
    pass


def frozen(record):
    """A copy that later changes to the record do not reach."""
    clone = object.__new__(type(record))
    clone.__dict__ = {
        k: v.copy() if type(v) in (list, dict) else v for k, v in vars(record).items()
    }
    return clone


def digest_of(arrays):
    parts = [name.encode() + array.tobytes() for name, array in sorted(arrays.items())]
    return hashlib.blake2b(b"".join(parts), digest_size=6).hexdigest()


class Disk:
    def __init__(self):
        self.run, self.manifest = Run(), None
        self.clients, self.tasks, self.versions, self.blobs = {}, {}, {}, {}

    def save(self, effects):
        self.run = frozen(effects.run) if effects.run else self.run
        self.manifest = effects.manifest or self.manifest
        for table in ("clients", "tasks", "versions"):
            rows = getattr(self, table)
            for key, record in getattr(effects, table).items():
                if record is None:
                    rows.pop(key, None)
                else:
                    rows[key] = frozen(record)

    def snapshot(self):
        self.versions = dict(sorted(self.versions.items()))
        tables = (
            [*map(frozen, rows.values())] for rows in (self.clients, self.tasks, self.versions)
        )
        return Snapshot(frozen(self.run), copy(self.manifest), *tables)


class Server:
    def __init__(self, world):
        self.world = world
        self.disk = Disk()
        self.boot()

    def boot(self):
        world = self.world
        self.skew = world.random.uniform(0, 1000) - world.now  # A monotonic clock starts anywhere.
        self.core = Federation(world.config, self.disk.snapshot(), world.now + self.skew)
        self.polls, self.booted = {}, world.now
        world.oracle.check_disk(self.disk)

    def step(self, event, job=None):
        """As the driver does it: apply, publish blobs, commit, collect, and only then answer."""
        core, disk, world = self.core, self.disk, self.world
        self.staged = {}
        core.at(world.now + self.skew)
        try:
            outcome = event(core)
        except Refusal as refusal:
            outcome = refusal
        effects = core.take_effects() if world.happens("unsettled") else core.settle()
        world.oracle.check_absences(core, world)
        self._may_crash()
        if self.staged or effects.writes or effects.collect:
            disk.blobs |= self.staged
            self._may_crash()
            disk.save(effects)
            world.oracle.saved(effects, job)
            self._may_crash()
            if effects.collect:
                pinned = core.state.pinned()
                disk.blobs = {key: blob for key, blob in disk.blobs.items() if key in pinned}
            world.oracle.check_disk(disk)
            world.oracle.check_memory(core, disk)
            self._may_crash()
        if core.given_up:  # It exits, and its supervisor starts it again.
            world.oracle.stops += 1
            raise Crash
        for started in effects.jobs:
            world.oracle.check_job(started)
            world.after(world.random.uniform(0, 2), self.if_alive, core, self._finish, started)
        for name in sorted(effects.woken & self.polls.keys()):
            world.after(0, self.if_alive, core, self._end_poll, self.polls.pop(name))
        return outcome

    def _may_crash(self):
        if self.world.happens("server_crash"):
            raise Crash

    def if_alive(self, core, action, *args):
        """Act, unless the server that was to act has died since."""
        if core is not None and core is self.core:
            try:
                action(*args)
            except Crash:
                self.core = None
                self.world.after(self.world.random.expovariate(1 / 5), self.boot)

    def _stage(self, arrays):
        digest = digest_of(arrays)
        self.staged[digest] = arrays
        return digest

    def _finish(self, job):
        def write(arrays):
            self.world.oracle.check_model(arrays)
            return self._stage(arrays)

        work = Aggregation(
            self.world.config, self.disk.manifest, self.disk.blobs.__getitem__, write
        )
        if self.world.happens("job_error"):
            self.step(lambda core: core.failed(job, "an error"))
        elif isinstance(job, Serve) and job.base.weights not in self.disk.blobs:
            self.step(lambda core: core.spoiled(job, None, "damaged"))
        else:
            self.step(lambda core: core.done(job, self._bounding(job, work.run(job))), job)

    def _bounding(self, job, product):
        """As if a limit cut down the first result of every job."""
        if isinstance(job, Commit) and job.masked:
            self.world.oracle.check_sum(job, self.disk.blobs | self.staged, product)
        if isinstance(job, Start) or not inputs(job):
            return product
        return product._replace(bounded={inputs(job)[0].client: "its result"})

    def damage(self):
        """As the driver does when it finds a damaged blob, unless that is of the newest model."""
        kept = sorted({digest for v in self.core.state.versions.values() for digest in v.blobs})
        kept += self.core.state.run.supplied
        if kept:
            digest = self.world.random.choice(kept)
            self.step(lambda core: core.lose(digest))

    def deliver(self, call):
        self.if_alive(self.core, getattr(self, call.method), call)

    def join(self, call):
        def join(core):
            core.join(call.caller, manifest_of(self.world, call.caller.client), *call.args)
            core.report_spend(call.caller, call.spend)

        call.answer(self.step(join))

    def poll(self, call):
        undecided, served_version = call.args

        def poll(core):
            core.report_spend(call.caller, call.spend)
            return core.poll(call.caller, served_version is not None)

        poll_answer = self.step(poll)
        if (
            isinstance(poll_answer, Refusal)
            or poll_answer.task
            or poll_answer.over
            or poll_answer.undecided_task != undecided
            or (poll_answer.served and poll_answer.served.version != served_version)
        ):
            call.answer(poll_answer)
        elif self.core.poll_answer(call.caller) != poll_answer:
            self._end_poll(call)
        else:
            self.polls[call.caller.client] = call

    def _end_poll(self, call):
        call.answer(self.step(lambda core: core.poll_answer(call.caller)))

    def fail(self, call):
        call.answer(self.step(lambda core: core.fail(call.caller, call.args[0], "failed")))

    def exchange(self, call):
        call.answer(self.step(lambda core: core.exchange(call.caller, *call.args)))

    def leave(self, call):
        self.step(lambda core: core.leave(call.caller))

    def excuse(self, call):
        def event(core):
            client = core.state.clients.get(call.caller.client)
            failures = client and client.failures, core.state.run.failures
            core.excuse(call.caller, *call.args)
            if failures != (client and client.failures, core.state.run.failures):
                raise Broken(5, f"{client.name} is blamed for its excuse")

        self.step(event)

    def forget(self):
        state = self.core.state
        if state.run.started and state.clients and not self.core.rounds.finished:
            name = self.world.random.choice(sorted(state.clients))
            self.step(lambda core: core.control.forget(name))

    def fetch(self, call):
        bundles = call.args[0].served.bundles

        def check(core):
            for digest in bundles:
                core.check_fetch(call.caller, digest)

        outcome = self.step(check)
        if outcome is None and not self.disk.blobs.keys() >= set(bundles):
            raise Broken(2, "a served model may be fetched, but its blobs are gone")
        call.answer(outcome)

    def submit(self, call):
        task_id, version, deed, result = call.args
        kind = {Statistics: Kind.STATISTICS, Score: Kind.EVALUATION}.get(
            type(result), Kind.TRAINING
        )
        kind = getattr(result, "kind", kind)
        claim = Claim(task_id, kind, str(deed), version)
        outcome = self.step(lambda core: self._receive(core, call.caller, claim, result))
        if outcome is None:
            self.world.oracle.acknowledge(task_id, claim.fingerprint, self.disk)
        call.answer(outcome)

    def _receive(self, core, caller, claim, result):
        task, manifest = core.admit(caller, claim), core.state.manifest
        if task is None:
            return
        if isinstance(result, Reply):
            core.check_reply(task, result)
            core.receive(caller, claim, reply=result.content.hex())
            return
        if task.kind is Kind.SUPPLY:
            validation.check_built(result, manifest)
            self.world.supplied.add(digest := self._stage(result))
            core.receive(caller, claim, digest)
            return
        if task.sum:
            offered = Layout.of(result.arrays)
            validation.check_layout(offered, masked_layout(task, offered, core.state, core.config))
            core.receive(caller, claim, self._stage(result.arrays))
            return
        try:
            if task.kind is Kind.EVALUATION:
                score_validation.check_score(result, task.samples)
            elif task.kind is Kind.STATISTICS:
                validation.check_statistics(result, manifest, task.samples)
                result = result.to_arrays()
            else:
                initial = task.kind is Kind.INITIAL
                entries = self.world.manifest.first(False) if initial else self.world.update_entries
                validation.check_update(result, entries, self.world.config)
        except Refusal as refusal:
            core.refuse(caller, claim, str(refusal))
        if task.kind is Kind.EVALUATION:
            core.receive(caller, claim, score=result)
        else:
            core.receive(caller, claim, self._stage(result))

    def beat(self, processes):
        def renew(core):
            ended = []
            for process in processes:
                try:
                    if not core.heartbeat(process.caller, process.task) and process.task:
                        ended.append(process)
                except Refusal:
                    pass
            return ended

        for process in self.step(renew):
            process.stop_work()
        self.world.oracle.check_naming(self.core, processes, self.world.calm_for)
