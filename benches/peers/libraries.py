"""The Python libraries. Each is imported only in the process that measures it."""

from __future__ import annotations

import asyncio
import copy
import getpass
import os
import subprocess
import threading
import time
from pathlib import Path
from typing import Any, ClassVar

from base import CONCURRENCY, FEW, GRES, NEVER, PARTITION, Peer, in_threads, measured, memory_mb


class PsiJ(Peer):
    modes: ClassVar = {
        "sweep": "submit() in 8 threads",
        "distinct": "submit() in 8 threads",
        "status": "attach(), first background poll",
        "status-few": "attach(), first background poll",
        "latency": "Job.wait(), polls every 30 s",
    }

    def __init__(self, tag: str, folder: Path) -> None:
        import psij

        super().__init__(tag, folder)
        self.psij = psij

    def executor(self, **settings: int) -> Any:
        from psij.executors.batch.slurm import SlurmExecutorConfig

        config = SlurmExecutorConfig(work_directory=self.folder, **settings)
        return self.psij.JobExecutor.get_instance("slurm", config=config)

    def job(self, argv: list[str], **options: str) -> Any:
        # JobSpec.name does not reach Slurm, so the name is a custom attribute.
        options |= {"gres": GRES, "job-name": self.tag}
        custom = {f"slurm.{key}": value for key, value in options.items()}
        spec = self.psij.JobSpec(
            executable=argv[0],
            arguments=argv[1:],
            attributes=self.psij.JobAttributes(queue_name=PARTITION, custom_attributes=custom),
        )
        return self.psij.Job(spec)

    def submit(self, count: int, *, distinct: bool) -> list[str]:
        executor = self.executor(initial_queue_polling_delay=NEVER)

        def one(index: int) -> str:
            memory = str(memory_mb(index, distinct=distinct))
            # Custom attributes need a value, which --hold does not take.
            job = self.job(["/bin/echo", f"arg{index}"], mem=memory, begin="now+7days")
            executor.submit(job)
            return str(job.native_id)

        return in_threads(one, range(count))

    def refresh(self, ids: list[str]) -> None:
        # There is no refresh call: time the poll from when it is due to its last event.
        delay = 2
        executor = self.executor(initial_queue_polling_delay=delay, queue_polling_interval=NEVER)
        due = time.monotonic() + delay
        states: list[object] = []
        complete = threading.Event()

        def on_status(_job: object, status: Any) -> None:
            states.append(status.state)
            if len(states) == len(ids):
                complete.set()

        executor.set_job_status_callback(on_status)
        for native_id in ids:
            executor.attach(self.psij.Job(), native_id)
        with measured() as extra:
            if time.monotonic() > due or not complete.wait(120):
                raise RuntimeError("the first poll did not cover every job")
            extra["wall_s"] = time.monotonic() - due
        if states.count(self.psij.JobState.QUEUED) != len(ids):
            raise RuntimeError("some jobs were not reported as queued")

    def watch(self, scripts: list[str]) -> list[float]:
        executor = self.executor()

        def wait(script: str) -> float:
            job = self.job(["/bin/sh", script])
            executor.submit(job)
            job.wait()
            return time.time()

        return in_threads(wait, scripts)


class Submitit(Peer):
    modes: ClassVar = {
        "sweep": "map_array()",
        "distinct": "an executor per job (avoids its 0.2 s throttle), 8 threads",
        "status": "get_info(mode='force'), then Job.state (sacct)",
        "status-few": "get_info(mode='force'), then Job.state (sacct)",
        "latency": "Job.wait(), looks for the result file every 1 s",
    }
    has_arrays = True

    def __init__(self, tag: str, folder: Path) -> None:
        import submitit

        super().__init__(tag, folder)
        self.submitit = submitit

    def executor(self, memory: int = 1000, *, hold: bool = True) -> Any:
        executor = self.submitit.SlurmExecutor(self.folder)
        executor.update_parameters(
            job_name=self.tag,
            partition=PARTITION,
            gres=GRES,
            mem=f"{memory}M",
            additional_parameters={"hold": True} if hold else {},
        )
        return executor

    def submit(self, count: int, *, distinct: bool) -> list[str]:
        def one(index: int) -> str:
            executor = self.executor(memory_mb(index, distinct=distinct))
            return str(executor.submit(print, f"arg{index}").job_id)

        return in_threads(one, range(count))

    def sweep(self, count: int) -> None:
        self.executor().map_array(print, [f"arg{i}" for i in range(count)])

    def refresh(self, ids: list[str]) -> None:
        jobs: list[Any] = [self.submitit.SlurmJob(self.folder, i) for i in ids]
        with measured() as extra:
            jobs[0].get_info(mode="force")
            extra["pending"] = sum(job.state == "PENDING" for job in jobs)

    def watch(self, scripts: list[str]) -> list[float]:
        def wait(script: str) -> float:
            self.executor(hold=False).submit(subprocess.call, ["sh", script]).wait()
            return time.time()

        return in_threads(wait, scripts)


class Parsl(Peer):
    """SlurmProvider alone: with no DataFlowKernel there is no usage tracking."""

    modes: ClassVar = {
        "sweep": "SlurmProvider.submit() in 8 threads",
        "distinct": "a copy of the provider per job, 8 threads",
        "status": "status(), status_batch_size=10000 (sacct)",
        "status-few": "status() (sacct)",
        "latency": "status() every status_polling_interval (60 s)",
    }
    can_attach = False

    def __init__(self, tag: str, folder: Path) -> None:
        super().__init__(tag, folder)
        self.held = self.provider("#SBATCH --hold\n#SBATCH --mem=1000")

    def provider(self, options: str = "") -> Any:
        from parsl.launchers import SimpleLauncher
        from parsl.providers import SlurmProvider

        provider: Any = SlurmProvider(
            partition=PARTITION,
            gres=GRES,
            exclusive=False,
            scheduler_options=options,
            status_batch_size=10_000,
            cmd_timeout=120,
            launcher=SimpleLauncher(),
        )
        provider.script_dir = str(self.folder)
        return provider

    def submit(self, count: int, *, distinct: bool) -> list[str]:
        def one(index: int) -> str:
            provider = self.held
            if distinct:
                # A copy, because the constructor lists the day's jobs with sacct.
                provider = copy.copy(self.held)
                memory = f"#SBATCH --mem={memory_mb(index, distinct=True)}\n"
                provider.scheduler_options += memory
            name = f"{self.tag}-{index}"
            return str(provider.submit(f"/bin/echo arg{index}", 1, name))

        return in_threads(one, range(count))

    def refresh(self, ids: list[str]) -> None:
        with measured() as extra:
            statuses = self.held.status(ids)
            extra["pending"] = sum(s.state.name == "PENDING" for s in statuses)

    def watch(self, scripts: list[str]) -> list[float]:
        provider = self.provider()
        ids = [provider.submit(f"sh {script}", 1, self.tag) for script in scripts]
        learnt: dict[str, float] = {}
        while len(learnt) < len(ids):
            time.sleep(provider.status_polling_interval)
            for job_id, status in zip(ids, provider.status(ids), strict=True):
                if status.terminal:
                    learnt.setdefault(job_id, time.time())
        return [learnt[job_id] for job_id in ids]


class StopOnLongSleep(asyncio.SelectorEventLoop):
    """Stops when a task sleeps for NEVER, which marks the end of one polling round."""

    def call_later(self, delay: float, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if delay == NEVER:
            self.stop()
        return super().call_later(delay, *args, **kwargs)


class Ert(Peer):
    """SlurmDriver has no GPU or hold option; its sbatch_cmd hook supplies them."""

    modes: ClassVar = {
        "sweep": "SlurmDriver.submit(), 8 at once",
        "distinct": "SlurmDriver.submit(), 8 at once",
        "status": "one round of poll()",
        "status-few": "one round of poll()",
        "latency": "poll() every 2 s, FinishedEvent",
    }
    can_attach = False

    def __init__(self, tag: str, folder: Path) -> None:
        super().__init__(tag, folder)
        self.loop = StopOnLongSleep()
        self.held = self.driver("--hold", poll_period=NEVER)

    def driver(self, flag: str = "", **settings: Any) -> Any:
        from ert.scheduler import SlurmDriver

        wrapper = self.folder / f"sbatch{flag}"
        wrapper.write_text(f'#!/bin/sh\nexec sbatch --gres={GRES} {flag} "$@"\n')
        wrapper.chmod(0o755)
        return SlurmDriver(
            sbatch_cmd=str(wrapper),
            queue_name=PARTITION,
            user=getpass.getuser(),
            **settings,
        )

    def submit(self, count: int, *, distinct: bool) -> list[str]:
        indexes = iter(range(count))

        async def worker() -> None:
            for index in indexes:
                memory = memory_mb(index, distinct=distinct) * 2**20
                argv = ("/bin/echo", f"arg{index}")
                await self.held.submit(index, *argv, name=self.tag, realization_memory=memory)

        workers = [self.loop.create_task(worker()) for _ in range(CONCURRENCY)]
        self.loop.run_until_complete(asyncio.gather(*workers))
        return []

    def refresh(self, ids: list[str]) -> None:
        task = self.loop.create_task(self.held.poll())
        task.add_done_callback(lambda t: None if t.cancelled() else self.loop.stop())
        with measured():
            self.loop.run_forever()
            if task.done():
                task.result()
        task.cancel()
        self.loop.run_until_complete(asyncio.wait([task]))

    def watch(self, scripts: list[str]) -> list[float]:
        from ert.scheduler.event import FinishedEvent

        async def wait_all() -> list[float]:
            driver = self.driver()
            for index, script in enumerate(scripts):
                await driver.submit(index, "/bin/sh", script, name=self.tag)
            polling = asyncio.create_task(driver.poll())
            learnt: dict[int, float] = {}
            while len(learnt) < len(scripts):
                if isinstance(event := await driver.event_queue.get(), FinishedEvent):
                    learnt[event.iens] = time.time()
            polling.cancel()
            return [learnt[index] for index in range(len(scripts))]

        return asyncio.run(wait_all())


class Slurpy(Peer):
    """A generated slurmrestd client (v0.0.42). It has no way to watch a job."""

    modes: ClassVar = {
        "sweep": "one post_job_submit() with a hand-written array script",
        "distinct": "post_job_submit() in 8 threads",
        "status": "get_jobs(); get_jobs_state() rejects the server's reply",
        "status-few": "get_job() for each, 8 threads",
    }
    has_arrays = True

    def __init__(self, tag: str, folder: Path) -> None:
        import slurpy.v0042 as slurpy

        super().__init__(tag, folder)
        config = slurpy.Configuration(host=os.environ["SLURMRESTD_URL"])
        config.api_key["user"] = getpass.getuser()
        config.api_key["token"] = os.getenv("SLURM_JWT") or os.environ["SLURM_LAB_JWT"]
        self.slurpy: Any = slurpy
        self.api: Any = slurpy.SlurmApi(slurpy.ApiClient(config))

    def post(self, script: str, memory: int, array: str | None = None) -> str:
        job = self.slurpy.JobDescMsg(
            name=self.tag,
            partition=PARTITION,
            tres_per_node=f"gres/{GRES}",
            memory_per_node=self.slurpy.Uint64NoValStruct(set=True, number=memory),
            hold=True,
            array=array,
            script=script,
            environment=["PATH=/usr/bin:/bin"],
            current_working_directory=str(self.folder),
        )
        return str(self.api.post_job_submit(self.slurpy.JobSubmitReq(job=job)).job_id)

    def submit(self, count: int, *, distinct: bool) -> list[str]:
        def one(index: int) -> str:
            script = f"#!/bin/sh\n/bin/echo arg{index}\n"
            return self.post(script, memory_mb(index, distinct=distinct))

        return in_threads(one, range(count))

    def sweep(self, count: int) -> None:
        self.post(self.array_script(count), 1000, f"0-{count - 1}")

    def refresh(self, ids: list[str]) -> None:
        with measured() as extra:
            if len(ids) <= FEW:
                jobs = in_threads(lambda i: self.api.get_job(i).jobs[0], ids)
            else:
                jobs = self.api.get_jobs().jobs
            states = {str(job.job_id): job.job_state for job in jobs}
            extra["pending"] = sum(states.get(i) == ["PENDING"] for i in ids)
