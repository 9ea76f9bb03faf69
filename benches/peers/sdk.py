"""This SDK, driven through benches/workloads.rs, whose path is in HPC_BENCH, or the command, in HPC."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any, ClassVar

from base import PARTITION, Peer, measured, run


class Sdk(Peer):
    backend = "cli"
    modes: ClassVar = {
        "sweep": "submit_all() on a new client",
        "distinct": "submit_all() on a new client",
        "status": "refresh(), then Job::state()",
        "status-few": "refresh(), then Job::state()",
        "latency": "Job::wait()",
    }
    has_arrays = True

    def __init__(self, tag: str, folder: Path) -> None:
        super().__init__(tag, folder)
        self.is_attached = False
        self.process = subprocess.Popen(
            [os.environ["HPC_BENCH"], self.backend, tag],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"XDG_STATE_HOME": str(folder)},
        )

    def ask(self, *words: object) -> Any:
        assert self.process.stdin and self.process.stdout
        print(*words, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def submit(self, count: int, *, distinct: bool) -> list[str]:
        self.own_figures = self.ask("distinct" if distinct else "sweep", count)
        return []

    def refresh(self, ids: list[str]) -> None:
        if not self.is_attached:
            self.ask("attach", *ids)
            self.is_attached = True
        with measured() as extra:
            extra |= self.ask("refresh")
        if extra["waiting"] != len(ids):
            raise RuntimeError("some jobs were not reported as waiting")

    def watch(self, scripts: list[str]) -> list[float]:
        return list(self.ask("watch", *scripts)["learnt"])


class SdkRest(Sdk):
    backend = "rest"


class Command(Peer):
    modes: ClassVar = {"sweep": "hpc submit --each, with the program's start"}
    has_arrays = True

    def sweep(self, count: int) -> None:
        os.environ["XDG_STATE_HOME"] = str(self.folder)
        Path("commands").write_text("".join(f"/bin/echo arg{i}\n" for i in range(count)))
        where = ("--name", self.tag, "--queue", PARTITION, "--gpus", "1", "--memory", "1000M")
        run(os.environ["HPC"], "submit", "--each", "commands", "--hold", *where)


class BareHttp(Sdk):
    """The floor for REST."""

    backend = "http"
    modes: ClassVar = {"distinct": "reqwest, 8 at once, replies not read as JSON"}
