"""Slurm's own commands."""

from __future__ import annotations

import time
from typing import ClassVar

from base import FEW, GRES, PARTITION, Peer, in_threads, measured, memory_mb, run


class Raw(Peer):
    """The floor: Slurm's commands, used as well as they can be."""

    modes: ClassVar = {
        "sweep": "one sbatch --array",
        "distinct": "sbatch, 8 at once",
        "status": "squeue --me -t all",
        "status-few": "squeue --only-job-state -j",
        "latency": "sbatch --wait",
    }
    has_arrays = True

    def sbatch(self, *args: str) -> str:
        where = (f"-J{self.tag}", f"-p{PARTITION}", f"--gres={GRES}", "-o/dev/null")
        return run("sbatch", "--parsable", *where, *args).strip().split(";")[0]

    def submit_one(self, index: int, *, distinct: bool) -> str:
        memory = f"--mem={memory_mb(index, distinct=distinct)}"
        return self.sbatch("--hold", memory, f"--wrap=/bin/echo arg{index}")

    def submit(self, count: int, *, distinct: bool) -> list[str]:
        return in_threads(lambda i: self.submit_one(i, distinct=distinct), range(count))

    def sweep(self, count: int) -> None:
        script = self.folder / "sweep.sh"
        script.write_text(self.array_script(count))
        self.sbatch("--hold", "--mem=1000", f"--array=0-{count - 1}", str(script))

    def selection(self, ids: list[str]) -> list[str]:
        if len(ids) <= FEW:
            return ["--only-job-state", "-j", ",".join(ids)]
        return ["--me"]

    def refresh(self, ids: list[str]) -> None:
        with measured() as extra:
            text = run("squeue", "-h", "-tall", "-o%i %T", *self.selection(ids))
            states = dict(line.split() for line in text.splitlines())
            extra["pending"] = sum(states.get(i) == "PENDING" for i in ids)

    def watch(self, scripts: list[str]) -> list[float]:
        def wait(script: str) -> float:
            self.sbatch("--wait", script)
            return time.time()

        return in_threads(wait, scripts)


class RawPlain(Raw):
    """The floor as a shell loop reaches it."""

    modes: ClassVar = {
        "sweep": "sbatch, one at a time",
        "distinct": "sbatch, one at a time",
        "status-few": "squeue -j",
    }
    has_arrays = False

    def submit(self, count: int, *, distinct: bool) -> list[str]:
        return [self.submit_one(i, distinct=distinct) for i in range(count)]

    def sweep(self, count: int) -> None:
        self.submit(count, distinct=False)

    def selection(self, ids: list[str]) -> list[str]:
        return ["-j", ",".join(ids)]
