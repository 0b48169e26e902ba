"""The real driver's steps, validation and aggregation, on the memory store. It may crash."""

from fedkeel.errors import Refusal, UserError
from fedkeel.tensors.blobs import DamagedBlob
from fedkeel.tensors.bundles import digest_of
from fl_server.core.effects import Commit, Proceed, Serve, Start, Tally, inputs
from fl_server.federation.events import Claim
from fl_server.stepping import Step, Stepper
from fl_server.storage.ledger import Ledger
from tests.simulation import frozen
from tests.simulation.frozen import manifest_of
from tests.simulation.oracle import Broken
from tests.simulation.store import Crash, CrashingStore
from tests.support.results import hand_in

MOST_WRITES = 3  # Of one step: its blobs, its rows and a clean-up.


class WatchedStepper(Stepper):
    """Its jobs may fail, and what they make is checked."""

    def __init__(self, world, ledger, now):
        super().__init__(world.config, ledger, now)
        self.world = world

    def run_job(self, job):
        self.unexpected, self.made_product = None, False
        ending = super().run_job(job)
        if self.unexpected:  # The driver takes it for a method's fault, and would go on.
            raise self.unexpected
        return ending

    def _aggregate(self, job, write):
        made = {}

        def checked(arrays):
            self.world.oracle.check_model(arrays)
            made[digest := write(arrays)] = arrays
            return digest

        if self.world.happens("job_error"):
            raise ValueError("an error")
        try:
            product = super()._aggregate(job, checked)
            if isinstance(job, Commit) and job.masked:
                blobs = self.world.server.disk.blobs
                self.world.oracle.check_sum(job, lambda d: made.get(d) or blobs.open(d), product)
        except Exception as error:
            may_be_lost = job.base.weights if isinstance(job, Serve) else None
            if not (isinstance(error, DamagedBlob) and error.digest == may_be_lost):
                self.unexpected = error
            raise
        self.made_product = True
        if isinstance(job, Start | Tally | Proceed):
            return product
        # As if a limit cut down the first result of every job.
        return product._replace(bounded={inputs(job)[0].client: "its result"})


class Server:
    """Stands in for the driver's event loop, and for the gRPC service."""

    def __init__(self, world):
        self.world = world
        self.disk = CrashingStore()
        self.boot()

    def boot(self):
        world = self.world
        self.skew = world.random.uniform(0, 1000) - world.now  # A monotonic clock starts anywhere.
        self.opening = Ledger.writing(self.disk, {})  # A crash never closes it.
        ledger = self.opening.__enter__()
        if ledger.repaired:
            raise Broken(2, f"a crash has damaged the ledger: {ledger.repaired}")
        world.oracle.check_disk(self.disk)
        self.stepper = WatchedStepper(world, ledger, world.now + self.skew)
        self.core = self.stepper.core
        self.polls, self.booted = {}, world.now

    def step(self, event, staged=(), job=None):
        core, disk, world = self.core, self.disk, self.world
        effects = None

        def settle():
            nonlocal effects
            effects = core.take_effects() if world.happens("unsettled") else core.settle()
            world.oracle.check_absences(core, world)
            return effects

        batch = self.stepper.apply([Step(event, staged)], world.now + self.skew, settle)
        changes = batch.writes or effects.collect
        points = range(1 + MOST_WRITES * changes)
        writes = next((point for point in points if world.happens("server_crash")), None)
        with disk.crashing_after(writes, on_commit=lambda: world.oracle.saved(effects, job)):
            (outcome,), effects = batch.store()
            if effects.collect:
                self.stepper.clean_up()()
            if changes:
                world.oracle.check_disk(disk)
                world.oracle.check_memory(core, disk)
        try:
            self.stepper.stop_if_given_up()
        except UserError:  # It exits, and its supervisor starts it again.
            world.oracle.stops += 1
            raise Crash from None
        for started in effects.jobs:
            world.oracle.check_job(started)
            world.after(world.random.uniform(0, 2), self.if_alive, core, self._finish, started)
        for name in sorted(effects.woken & self.polls.keys()):
            world.after(0, self.if_alive, core, self._end_poll, self.polls.pop(name))
        return outcome

    def if_alive(self, core, action, *args):
        """Act, unless the server that was to act has died since."""
        if core is not None and core is self.core:
            try:
                action(*args)
            except Crash:
                self.core = None
                self.world.after(self.world.random.expovariate(1 / 5), self.boot)

    def _finish(self, job):
        stepper = self.stepper
        ending, lost = stepper.run_job(job)
        if lost and not self.step(lambda core: core.lose(lost)):
            raise Broken(2, "the newest model is gone")
        self.step(*ending, job if stepper.made_product else None)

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
            name = call.caller.client
            earlier = self.stepper.absent(name)
            core.join(call.caller, manifest_of(self.world, name), *call.args, earlier=earlier)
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
        elif (
            call.caller.client not in self.core.state.clients
            or self.core.poll_answer(call.caller) != poll_answer
        ):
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
        if state.run.started and state.clients and not self.core.training.finished:
            name = self.world.random.choice(sorted(state.clients))
            self.step(lambda core: core.control.forget(name))

    def fetch(self, call):
        bundles = call.args[0].served.bundles

        def check(core):
            for digest in bundles:
                core.check_fetch(call.caller, digest)

        outcome = self.step(check)
        if outcome is None and not self.disk.blobs.digests() >= set(bundles):
            raise Broken(2, "a served model may be fetched, but its blobs are gone")
        call.answer(outcome)

    def submit(self, call):
        task_id, version, deed, result = call.args
        claim = Claim(task_id, str(deed), version)
        staged = []

        def stage(arrays):
            staged.append(self.disk.blobs.stage(arrays))
            return staged[-1].digest

        if result.arrays.keys() == {frozen.NAME}:  # First, since the step may store it and crash.
            self.world.supplied.add(digest_of(result.arrays))
        outcome = self.step(lambda core: hand_in(core, call.caller, claim, result, stage), staged)
        if outcome is None:
            self.world.oracle.acknowledge(task_id, claim.fingerprint, self.disk)
        call.answer(outcome)

    def beat(self, processes):
        def renew(core):
            ended = []
            for process in processes:
                try:
                    is_wanted = core.heartbeat(process.caller, process.task, process.is_queued)
                    if process.task and not is_wanted:
                        ended.append(process)
                except Refusal:
                    pass
            return ended

        for process in self.step(renew):
            process.stop_work()
        self.world.oracle.check_naming(self.core, processes, self.world.calm_for)
