"""The pretend cluster: its hosts, its settings, and the jobs in $LSF_ENVDIR/jobs.json."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

Job = dict[str, Any]
HOME = Path(os.environ.get("LSF_ENVDIR", "/nonexistent"))


class Refusal(Exception):
    """Ends a command with status 255."""


class Host(NamedTuple):
    name: str
    resources: str
    model: str = ""
    gpus: int = 0
    gib: float = 0
    factor: str = "-"
    vendor: str = "Nvidia"


SLOTS = 64
QUEUES = {"normal": "all", "gpu": "gpuhosts/", "cpu": "all ~gpuhosts/", "owner": "gpu1"}
# The caller is not among the users of these.
FORBIDDEN = ["owner"]


def setting(name: str, default: str = "") -> str:
    found = re.search(rf"^{name}=\"?(.*?)\"?$", (HOME / "lsf.conf").read_text(), re.MULTILINE)
    return found[1] if found else default


def hosts() -> list[Host]:
    every = [
        Host("cpu1", "mg"),
        Host("cpu2", ""),
        Host("gpu1", "nvlink", setting("STANDIN_MODEL_PREFIX") + "NVIDIAA100_SXM4_80GB", 4, 79.3, "8.0"),
        Host("gpu2", "", "TeslaT4", 2, 15, "7.5"),
        Host("amd1", "", "AMDInstinctMI210", 2, 63.9, "-", "AMD"),
    ]
    hidden = setting("STANDIN_HIDES_VENDOR")
    return [Host(host.name, host.resources) if host.vendor == hidden else host for host in every]


def read_jobs() -> list[Job]:
    path = HOME / "jobs.json"
    return list(json.loads(path.read_text())) if path.exists() else []


@contextmanager
def changing_jobs() -> Iterator[list[Job]]:
    with open(HOME / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        jobs = read_jobs()
        yield jobs
        (HOME / "jobs.new").write_text(json.dumps(jobs))
        os.replace(HOME / "jobs.new", HOME / "jobs.json")
        fcntl.flock(lock, fcntl.LOCK_UN)


def title(job: Job) -> str:
    return f"{job['id']}[{job['index']}]" if job["index"] else str(job["id"])


def matching(jobs: list[Job], word: str) -> list[Job]:
    parts = re.fullmatch(r"(\d+)(?:\[(\d+)\])?", word)
    if not parts:
        raise Refusal(f"{word}: Illegal job ID")
    if parts[1] == "0":
        return jobs
    return [job for job in jobs if job["id"] == int(parts[1]) and parts[2] in (None, str(job["index"]))]


def has_ended(job: Job) -> bool:
    return job["stat"] in ("DONE", "EXIT")
