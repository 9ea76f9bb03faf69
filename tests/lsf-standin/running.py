"""Placing and running jobs. A process of its own looks after each submission."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import cluster
import grammar
from cluster import Job


def send(job: Job, name: str) -> None:
    with suppress(ProcessLookupError):
        os.killpg(job["pid"], signal.Signals["SIG" + name])


def end(job: Job, reason: str) -> None:
    job.update(stat="EXIT", reason=reason, ended=time.time())


def act(job: Job, command: str, name: str | None) -> None:
    is_waiting = job["stat"] in ("PEND", "PSUSP")
    if name and not is_waiting:
        send(job, name)
    elif command == "bkill" and is_waiting:
        end(job, "TERM_OWNER: job killed by owner")
    elif command in ("bkill", "brequeue") and not is_waiting:
        reason = "TERM_OWNER: job killed by owner" if command == "bkill" else "TERM_REQUEUE_OWNER: job requeued"
        job.update(reason=reason, kill_at=time.time() + 5)
        send(job, "INT")
    elif command == "bstop":
        job["stat"] = "PSUSP" if is_waiting else "USUSP"
    elif command == "bresume":
        job["stat"] = "PEND" if is_waiting else "RUN"


def conditions_met(job: Job, jobs: list[Job]) -> bool | None:
    verdicts: list[bool | None] = []
    for kind, word in job["waits_for"]:
        states = [other["stat"] for other in cluster.matching(jobs, word)]
        wanted = {"done": {"DONE"}, "exit": {"EXIT"}, "started": {"RUN", "DONE", "EXIT"}}.get(kind, {"DONE", "EXIT"})
        if kind == "numexit":
            verdicts.append("EXIT" in states or (False if set(states) == {"DONE"} else None))
        else:
            verdicts.append(set(states) <= wanted or (False if set(states) & ({"DONE", "EXIT"} - wanted) else None))
    return False if False in verdicts else None if None in verdicts else True


def is_suitable(job: Job, host: cluster.Host) -> bool:
    select = job["resources"].get("select", "")
    words = set(re.findall(r"\b[a-z]\w*", re.sub(r"\w+\s*[=!]=\s*'.*?'|mem>\w+", "", select)))
    if job["queue"] == "cpu" and host.gpus:
        return False
    if f"hname != '{host.name}'" in select or (words and not words & set(host.resources.split())):
        return False
    gpu = job["gpu"]
    if gpu is None:
        return job["queue"] != "gpu" or host.gpus > 0
    is_vendor = host.vendor.lower() == gpu.get("gvendor", "nvidia")
    return bool(
        host.gpus
        and is_vendor
        and gpu.get("gmodel", host.model) == host.model
        and grammar.gib(gpu.get("gmem", "0G")) <= host.gib
    )


def is_exclusive(job: Job) -> bool:
    return bool(job["gpu"].get("j_exclusive") == "yes" or job["gpu"].get("mode") == "exclusive_process")


def place(job: Job, jobs: list[Job]) -> str:
    """Gives the job its hosts and GPUs, or says why it waits."""
    tile = re.search(r"ptile=(\d+)", job["resources"].get("span", ""))
    each = int(tile[1]) if tile else min(job["slots"], cluster.SLOTS)
    suitable = [host for host in cluster.hosts() if is_suitable(job, host)]
    hosts: list[str] = []
    gpus: dict[str, list[int]] = {}
    for host in suitable:
        tasks = min(each, job["slots"] - len(hosts))
        count, _, scope = ("0" if job["gpu"] is None else job["gpu"].get("num", "1")).partition("/")
        wanted = int(count) * (tasks if scope == "task" else 1)
        others = [other for other in jobs if other["stat"] == "RUN" and host.name in other["gpus"]]
        taken = {
            gpu
            for other in others
            if wanted and (is_exclusive(other) or is_exclusive(job))
            for gpu in other["gpus"][host.name]
        }
        free = [gpu for gpu in range(host.gpus) if gpu not in taken]
        if tasks and len(free) >= wanted:
            hosts += [host.name] * tasks
            gpus |= {host.name: free[:wanted]} if wanted else {}
    if len(hosts) < job["slots"]:
        return "Not enough GPUs available" if suitable else "There are no suitable hosts for the job"
    job.update(hosts=hosts, gpus=gpus)
    return ""


def variables(job: Job) -> dict[str, str]:
    """What -env lets through."""
    entries = [entry.strip() for entry in re.findall(r"(?:[^,']|'[^']*')+", job["options"].get("env", "all"))]
    always = ("HOME", "USER", "LSF_ENVDIR")
    env = {
        name: value
        for name, value in os.environ.items()
        if name in always or name in entries or ("all" in entries and "~" + name not in entries)
    }
    pairs = [entry.split("=", 1) for entry in entries if "=" in entry]
    return {"PATH": "/usr/bin:/bin", **env, **{name: value.strip("'") for name, value in pairs}}


def start(job: Job) -> "subprocess.Popen[bytes]":
    env = {
        **variables(job),
        "LSB_JOBID": str(job["id"]),
        "LSB_JOBINDEX": str(job["index"]),
        "LSB_HOSTS": " ".join(job["hosts"]),
    }
    env["PATH"] = f"{Path(__file__).parent / 'bin'}:{env['PATH']}"
    if own := job["gpus"].get(job["hosts"][0]):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, own))
    path = cluster.HOME / f"{job['id']}.job"
    command = [str(path)] if path.read_bytes().startswith(b"#!") else ["sh", str(path)]
    with open(cluster.HOME / f"{cluster.title(job)}.out", "wb") as spool:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=spool, stderr=spool, start_new_session=True
        )
    job.update(stat="RUN", started=time.time(), pid=process.pid, reason="", kill_at=None, pending="")
    return process


def finish(job: Job, code: int) -> None:
    send(job, "KILL")
    if "REQUEUE" in job["reason"]:
        job.update(stat="PEND", reason="", begin=time.time() + 5, hosts=[], gpus={}, started=None, warned=False)
        return
    job.update(
        stat="DONE" if code == 0 and not job["reason"] else "EXIT",
        code=code if code >= 0 else 128 - code,
        ended=time.time(),
    )
    # As LSF does, the output arrives only now, behind a report.
    if path := job["options"].get("oo") or job["options"].get("o"):
        with suppress(OSError), open(path.replace("%J", str(job["id"])).replace("%I", str(job["index"])), "ab") as log:
            log.write(b"Sender: LSF System <lsfadmin@localhost>\n\nThe output (if any) follows:\n\n")
            log.write((cluster.HOME / f"{cluster.title(job)}.out").read_bytes())


def tend(job: Job, jobs: list[Job], processes: "dict[int, subprocess.Popen[bytes]]") -> None:
    now, options = time.time(), job["options"]
    if job["stat"] == "PEND":
        met = conditions_met(job, jobs)
        if met is False and "ti" in options:
            end(job, "TERM_ORPHAN_SYSTEM: orphaned job terminated automatically by LSF")
        elif not met:
            job["pending"] = "Job dependency condition not satisfied"
        elif now < job["begin"]:
            job["pending"] = "The job has a specified start time"
        elif sum(other["id"] == job["id"] and other["stat"] == "RUN" for other in jobs) >= job["at_once"]:
            job["pending"] = "The job array has reached its running element limit"
        else:
            job["pending"] = place(job, jobs)
            if not job["pending"]:
                processes[job["index"]] = start(job)
    elif job["stat"] in ("RUN", "USUSP"):
        left = job["started"] + 60 * grammar.minutes(options.get("W", "99999")) - now
        if (code := processes[job["index"]].poll()) is not None:
            finish(job, code)
        elif job["kill_at"] and now > job["kill_at"]:
            send(job, "KILL")
        elif left <= 0 and not job["reason"]:
            job.update(reason="TERM_RUNLIMIT: job killed after reaching LSF run time limit", kill_at=now + 5)
            send(job, "USR2")
        elif "wa" in options and left <= 60 * grammar.minutes(options["wt"]) and not job.get("warned"):
            job["warned"] = True
            send(job, options["wa"])


def detach(number: int) -> None:
    if os.fork():
        return
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    processes: dict[int, subprocess.Popen[bytes]] = {}
    try:
        while True:
            with cluster.changing_jobs() as jobs:
                own = [job for job in jobs if job["id"] == number and not cluster.has_ended(job)]
                for job in own:
                    tend(job, jobs, processes)
            if not own:
                break
            time.sleep(0.25)
    finally:
        # The cluster's folder is gone, or all is done.
        for process in processes.values():
            if process.poll() is None:
                send({"pid": process.pid}, "KILL")
        os._exit(0)
