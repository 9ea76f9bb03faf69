"""bsub, the control commands and blaunch."""

import getpass
import os
import re
import signal
import subprocess
import sys
import time

import cluster
import grammar
import running
from cluster import Refusal


def bsub(args: list[str]) -> int:
    given, command = grammar.options(args)
    script = " ".join(command) or sys.stdin.buffer.read().decode()
    options = {**({} if command else grammar.directives(script)), **given}
    last = {name: values[-1] for name, values in options.items()}
    resources = grammar.requirement(options.get("R", []))
    gpu = grammar.gpu(last["gpu"]) if "gpu" in last else None
    if legacy := re.search(r"ngpus_(?:shared|excl_p)=(\d+)", resources.get("rusage", "")):
        gpu = {"num": legacy[1]}
    if os.environ.get("BSUB_CHK_RESREQ"):
        print("Resource requirement string is valid.")
        return 0
    queue = last.get("q", cluster.setting("DEFAULT_QUEUE", "normal")).split()[0]
    if queue not in cluster.QUEUES:
        raise Refusal(f"{queue}: No such queue")
    if queue in cluster.FORBIDDEN:
        raise Refusal("User cannot use the queue")
    slots = int(last.get("n", "1").split(",")[0])
    if slots > cluster.SLOTS * len(cluster.hosts()):
        raise Refusal("Too many processors requested")
    if "ti" in last and "w" not in last:
        raise Refusal("-ti must be used with -w")
    name, indices, at_once = grammar.array(last.get("J", "job"))
    waits_for = grammar.conditions(last["w"]) if "w" in last else []
    begin = time.mktime(time.strptime(last["b"], "%Y:%m:%d:%H:%M")) if "b" in last else 0

    with cluster.changing_jobs() as jobs:
        for _, other in waits_for:
            if not cluster.matching(jobs, other):
                raise Refusal(f"{other}: No matching job found")
        number = max((job["id"] for job in jobs), default=100) + 1
        shared = {
            "id": number, "name": name, "user": getpass.getuser(), "queue": queue, "options": last,
            "resources": resources, "gpu": gpu, "slots": slots, "waits_for": waits_for, "begin": begin,
            "at_once": at_once, "stat": "PSUSP" if "H" in last else "PEND", "submitted": time.time(),
            "cwd": os.getcwd(), "hosts": [], "gpus": {},
        }  # fmt: skip
        jobs += [{**shared, "index": index} for index in indices]
    path = cluster.HOME / f"{number}.job"
    path.write_bytes(script.encode())
    path.chmod(0o755)
    if not os.environ.get("BSUB_QUIET"):
        print(f"Job <{number}> is submitted to {'' if 'q' in last else 'default '}queue <{queue}>.", flush=True)
    running.detach(number)
    return 0


def control(command: str, args: list[str]) -> int:
    signal = args[1] if args[:1] == ["-s"] else None
    words = args[2:] if signal else [word for word in args if word != "-a"]
    verb = {"bkill": "signaled" if signal else "terminated", "bstop": "stopped", "bresume": "resumed"}
    status = 0
    with cluster.changing_jobs() as jobs:
        for word in words:
            found = cluster.matching(jobs, word)
            live = [job for job in found if not cluster.has_ended(job)]
            if not live:
                print(
                    f"Job <{word}>: {'Job has already finished' if found else 'No matching job found'}", file=sys.stderr
                )
                status = 255
                continue
            for job in live:
                running.act(job, command, signal)
            print(f"Job <{word}> is being {verb.get(command, 'requeued')}")
    return status


def blaunch(args: list[str]) -> int:
    has_shell = args[:1] != ["-no-shell"]
    args = args if has_shell else args[1:]
    if args[:1] != ["-z"] or len(args) < 3:
        raise Refusal("Usage: blaunch [-no-shell] -z hosts command")
    command = ["/bin/sh", "-c", " ".join(args[2:])] if has_shell else args[2:]
    tasks = [subprocess.Popen(command) for _ in args[1].split()]

    def pass_on(number: int, _frame: object) -> None:
        for task in tasks:
            task.send_signal(number)

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, pass_on)
    return max(code if code >= 0 else 128 - code for code in [task.wait() for task in tasks])
