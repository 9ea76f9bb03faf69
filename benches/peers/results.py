#!/usr/bin/env python3
"""Prints the tables on time to result in docs/performance.md.

HPC_BENCH is benches/results.rs as built, and HPC is the command. Each sample runs in a new folder.
Arguments pick some of the parts: rates, busy, chain and large.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from base import rpc_counts, run

SLOTS = 4
TASKS = 20_000
EMPTY = "/bin/true"
POOL_FLAGS = ("--workers", "1", "--tasks-per-worker", str(SLOTS), "--gpus", "1", "--card", "a100")


def timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def ours(*order: object) -> Any:
    return json.loads(run(os.environ["HPC_BENCH"], *map(str, order)))


def api(count: int) -> float:
    return float(ours("tasks", count, EMPTY)["wall_s"])


def command(count: int) -> float:
    Path("tasks").write_text(f"{EMPTY}\n" * count)
    hpc = (os.environ["HPC"], "--label", "bench")
    submitting = timed(lambda: run(*hpc, "submit", "--each", "tasks", *POOL_FLAGS))
    return submitting + timed(lambda: run(*hpc, "wait"))


def xargs(count: int) -> float:
    return timed(lambda: subprocess.run(["xargs", f"-P{SLOTS}", "-n1", EMPTY], input=b"x\n" * count, check=True))


def hyperqueue(count: int) -> float:
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(str(Path("server").resolve()), WorkerConfig(cores=SLOTS)) as cluster:
        client, job = cluster.client(), Job()
        for _ in range(count):
            job.program([EMPTY])
        return timed(lambda: client.wait_for_jobs([client.submit(job)]))


def empty_command() -> str:
    return "/bin/true"


def parsl(count: int) -> float:
    import parsl
    from parsl.executors import HighThroughputExecutor

    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=SLOTS, cores_per_worker=0.1)
    task = parsl.bash_app(empty_command)
    with parsl.load(parsl.Config(executors=[executor], usage_tracking=0)):
        task().result()  # starts the workers
        return timed(lambda: [future.result() for future in [task() for _ in range(count)]])


def in_new_folder(work: Callable[..., Any], *args: object) -> Any:
    """Run it once the cluster is idle, with its own state folder and no output."""
    while run("squeue", "-h"):
        time.sleep(0.5)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        os.environ["XDG_STATE_HOME"] = folder
        result = work(*args)
        # A worker outlasts its tasks, and still writes to the folder.
        while run("squeue", "-h"):
            time.sleep(0.5)
        return result


def gpu_seconds_held() -> int:
    """How long the latest worker held its GPUs, added up."""
    time.sleep(2)  # lets accounting catch up
    return SLOTS * int(run("sacct", "-nX", "--name=pool-worker", "-oElapsedRaw").split()[-1])


def print_rates(samples: list[tuple[int, Callable[[int], float]]]) -> None:
    print("| Empty tasks | Through | Seconds | Tasks a second |\n|---|---|---|---|")
    for count, peer in samples:
        # HyperQueue forks its tasks from this process, and would be slowed by the memory of another peer.
        with ProcessPoolExecutor(1) as process:
            seconds = process.submit(in_new_folder, peer, count).result()
        print(f"| {count:,} | {peer.__name__} | {seconds:.1f} | {count / seconds:,.0f} |", flush=True)


def print_busy() -> None:
    seconds = in_new_folder(ours, "tasks", 400, "sleep", 1)["wall_s"]
    print(f"400 tasks of 1 s: {seconds:.1f} s, with the GPUs busy {400 / gpu_seconds_held():.1%} of the time held")


def print_large() -> None:
    """The machine's speed drifts, so the large run lies between two small ones."""
    for count in (TASKS, 10 * TASKS, TASKS):
        figures = in_new_folder(ours, "tasks", count, EMPTY)
        tenths = " ".join(f"{end - start:.1f}" for start, end in itertools.pairwise([0, *figures["tenths_s"]]))
        print(
            f"{count:,} tasks: {figures['wall_s']:.1f} s and {figures['peak_rss_mb']} MB; by tenths {tenths}",
            flush=True,
        )


def print_chain() -> None:
    before = rpc_counts()
    delays = in_new_folder(ours, "chain", 25)["delays_s"]
    print(f"Ends in a chain: the first {delays[0]:.3f} s, the 25th {delays[-1]:.3f} s, the slowest {max(delays):.3f} s")
    print("Requests during the chain:", dict(rpc_counts() - before))


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "rates": lambda: print_rates([(TASKS, peer) for peer in (api, hyperqueue, command, parsl, xargs)]),
        "busy": print_busy,
        "chain": print_chain,
        "large": print_large,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
