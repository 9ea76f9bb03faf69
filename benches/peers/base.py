"""What every peer has in common: the workloads' sizes, and how a sample is measured."""

from __future__ import annotations

import json
import re
import resource
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")
U = TypeVar("U")
Row = dict[str, Any]

PARTITION = "gpu"
GRES = "gpu:1"
CONCURRENCY = 8
FEW = 10
DURATIONS = (1, 20, 70)
NEVER = 86_400  # a polling delay, in seconds, that no measurement reaches


def run(*argv: str) -> str:
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def in_threads(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        return list(pool.map(function, items))


def memory_mb(index: int, *, distinct: bool) -> int:
    return 1000 + index if distinct else 1000


def rpc_counts() -> Counter[str]:
    """Count the controller's RPCs by type, leaving out sdiag's own."""
    found = re.findall(r"\n\s+([A-Z_]+)\s*\(\s*\d+\) count:(\d+)", run("sdiag"))
    return Counter({k: int(n) for k, n in found if k != "REQUEST_STATS_INFO"})


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


@contextmanager
def measured() -> Iterator[Row]:
    """Measure the block and print the sample. The block may add or override keys."""
    extra: Row = {}
    before = rpc_counts()
    cpu, start = cpu_seconds(), time.monotonic()
    yield extra
    wall, cpu = time.monotonic() - start, cpu_seconds() - cpu
    rpcs = rpc_counts() - before
    peak_kb = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    sample = {
        "wall_s": wall,
        "cpu_s": cpu,
        "peak_rss_mb": int(peak_kb) / 1024,
        "rpcs": rpcs.total(),
        "rpc_types": dict(rpcs),
    }
    print(json.dumps(sample | extra), flush=True)


class Peer:
    """One client. Its jobs' names start with `tag`, and its files go in `folder`."""

    modes: ClassVar[dict[str, str]]  # the workloads it can run, and how
    has_arrays = False
    can_attach = True  # can track jobs that it did not submit

    def __init__(self, tag: str, folder: Path) -> None:
        self.tag = tag
        self.folder = folder
        self.own_figures: Row = {}  # from a peer that works in another process

    def submit(self, count: int, *, distinct: bool) -> list[str]:
        """Submit separate held jobs, and return their ids if the peer shows them."""
        raise NotImplementedError

    def sweep(self, count: int) -> None:
        self.submit(count, distinct=False)

    def refresh(self, ids: list[str]) -> None:
        """Refresh the jobs' states once, inside `measured`."""
        raise NotImplementedError

    def watch(self, scripts: list[str]) -> list[float]:
        """Run the shell scripts; return when the caller learnt of each one's end."""
        raise NotImplementedError

    def array_script(self, count: int) -> str:
        table = " ".join(f"arg{i}" for i in range(count))
        return f'#!/bin/bash\na=({table})\n/bin/echo "${{a[$SLURM_ARRAY_TASK_ID]}}"\n'
