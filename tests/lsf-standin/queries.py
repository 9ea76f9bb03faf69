"""The commands that only read."""

import json
import os
import re
import time
from collections.abc import Iterable

import cluster
import grammar
from cluster import Job, Refusal, setting

PARAMETERS = {
    "DEFAULT_QUEUE": "normal",
    "MAX_JOB_ARRAY_SIZE": "1000",
    "CLEAN_PERIOD": "3600",
    "RESOURCE_RESERVE_PER_TASK": "N",
}


def stamp(seconds: float | None, form: str = "%b %e %H:%M") -> str:
    return time.strftime(form, time.localtime(seconds)) if seconds else ""


def print_json(command: str, count_key: str, args: list[str], rows: Iterable[dict[str, str]]) -> None:
    if "-json" not in args or "-o" not in args:
        raise Refusal(f"the stand-in for {command} prints only -o with -json")
    fields = args[args.index("-o") + 1].split()
    for field in set(fields) & set(setting("STANDIN_UNKNOWN_FIELDS").split()):
        raise Refusal(f"<{field}> in the format string is not a valid field name.")
    try:
        records = [row if "ERROR" in row else {field.upper(): row[field] for field in fields} for row in rows]
    except KeyError as field:
        raise Refusal(f"<{field.args[0]}> in the format string is not a valid field name.") from None
    reply = {"COMMAND": command, count_key: len(records), "RECORDS": records}
    print(json.dumps(reply, indent=2, separators=(",", ":"), ensure_ascii=False).replace("/", "\\/"))


def gpu_count(job: Job) -> str:
    if job["gpu"] is None:
        return ""
    count, _, scope = job["gpu"].get("num", "1").partition("/")
    return str(int(count) * (job["slots"] if scope == "task" else len(set(job["hosts"])) or 1))


def shortened(path: str) -> str:
    return re.sub(f"^{re.escape(os.path.expanduser('~').rstrip('/'))}(?=/|$)", "$HOME", path)


def job_fields(job: Job) -> dict[str, str]:
    limit = job.get("started") and job["started"] + 3600
    return {
        "jobid": str(job["id"]), "jobindex": str(job["index"]), "user": job["user"],
        "stat": "PDONE" if job["stat"] == "DONE" and "Ep" in job["options"] else job["stat"],
        "queue": job["queue"], "job_name": job["name"] + (f"[{job['index']}]" if job["index"] else ""),
        "job_description": job["options"].get("Jd", ""),
        "pend_reason": job.get("pending", "New job is waiting for scheduling") + ";" if job["stat"] == "PEND" else "",
        "exit_code": str(job.get("code") or ""), "exit_reason": job.get("reason", "") if job["stat"] == "EXIT" else "",
        "exec_host": ":".join(job["hosts"]), "submit_time": stamp(job["submitted"]), "start_time": stamp(job.get("started")),
        "finish_time": (stamp(job.get("ended") or limit) + " L") if limit or job.get("ended") else "",
        "cpu_used": "0.1 second(s)", "max_mem": "6 Mbytes", "output_file": job["options"].get("o", ""),
        "error_file": job["options"].get("e", ""), "sub_cwd": shortened(job["cwd"]),
        "exec_cwd": job["cwd"] if job.get("started") else "",
        "proj_name": job["options"].get("P", "default"),
        "runtimelimit": f"{grammar.minutes(job['options']['W']):.1f}" if "W" in job["options"] else "",
        "nreq_slot": str(job["slots"]), "nalloc_slot": str(len(job["hosts"]) or ""), "gpu_num": gpu_count(job),
        "gpu_alloc": ";".join(f"{host}:{','.join(map(str, gpus * job['hosts'].count(host)))}" for host, gpus in job["gpus"].items()),
    }  # fmt: skip


def bjobs(args: list[str]) -> None:
    cleaned = time.time() - int(setting("CLEAN_PERIOD", "3600"))
    jobs = [job for job in cluster.read_jobs() if (job.get("ended") or time.time()) >= cleaned]
    words = [word for word in args if word[:1].isdigit()]
    rows = [] if words else [job_fields(job) for job in jobs if "-a" in args or not cluster.has_ended(job)]
    for word in words:
        rows += (
            map(job_fields, cluster.matching(jobs, word))
            if cluster.matching(jobs, word)
            else [{"JOBID": word, "ERROR": f"Job <{word}> is not found"}]
        )
    print_json("bjobs", "JOBS", args, rows)


def bhist(args: list[str]) -> None:
    jobs = cluster.read_jobs()
    logs = args.pop(args.index("-n") + 1) if "-n" in args else "1"
    if logs != "0" and int(logs) <= int(setting("STANDIN_ROTATIONS", "0")):
        jobs = [job for job in jobs if not cluster.has_ended(job)]
    if "-S" not in args:
        jobs = [job for word in args if word[:1].isdigit() for job in cluster.matching(jobs, word)]
    if not jobs:
        raise Refusal("No matching job found")
    for job in jobs:
        events = [
            (job["submitted"], f"Submitted from host <localhost>, to Queue <{job['queue']}>, CWD <{job['cwd']}>;")
        ]
        if job.get("started"):
            hosts = " ".join(f"<{host}>" for host in job["hosts"])
            events.append(
                (
                    job["started"],
                    f"Dispatched {job['slots']} Task(s) on Host(s) {hosts}, Allocated {job['slots']} Slot(s);",
                )
            )
        if job["stat"] == "DONE":
            events.append((job["ended"], "Done successfully. The CPU time used is 0.1 seconds;"))
        elif job["stat"] == "EXIT":
            events.append(
                (
                    job["ended"],
                    f"Exited with exit code {job['code']}. The CPU time used is 0.1 seconds;"
                    if job.get("code")
                    else "Exited;",
                )
            )
            events.append((job["ended"], f"Completed <exit>; {job['reason']}".strip()))
        print(f"\nJob <{cluster.title(job)}>, Job Name <{job['name']}>, User <{job['user']}>, ", end="")
        print(f"Project <{job['options'].get('P', 'default')}>, ", end="")
        print(f"Command <#!/bin/bash>, Job Description <{job['options'].get('Jd', '')}>")
        for seconds, event in events:
            print(f"{stamp(seconds, '%a %b %e %H:%M:%S')}: {event}")
        print("-" * 78)


def bacct(_: list[str]) -> None:
    raise Refusal("bacct: Cannot open the accounting log file: Permission denied")


def print_gpus(heading: str, cells: "list[tuple[cluster.Host, int, str]]", args: list[str]) -> None:
    print(heading)
    for host, gpu, rest in cells:
        print(
            f"{host.name if gpu == 0 else '':<20} {gpu:>6} {host.model if '-w' in args else host.model[:15]:>20} {rest}"
        )


def each_gpu() -> list[tuple[cluster.Host, int]]:
    return [(host, gpu) for host in cluster.hosts() for gpu in range(host.gpus)]


def bhosts(args: list[str]) -> None:
    running = [job for job in cluster.read_jobs() if job["stat"] == "RUN"]
    if "-gpu" in args:
        counts = [
            (host, gpu, sum(gpu in job["gpus"].get(host.name, []) for job in running)) for host, gpu in each_gpu()
        ]
        print_gpus(
            "HOST_NAME GPU_ID MODEL MUSED MRSV NJOBS RUN SUSP RSV",
            [(h, g, f"564M 0M {n} {n} 0 0") for h, g, n in counts],
            args,
        )
        return
    used = [(host.name, sum(job["hosts"].count(host.name) for job in running)) for host in cluster.hosts()]
    print_json(
        "bhosts",
        "HOSTS",
        args,
        ({"host_name": name, "status": "ok", "max": str(cluster.SLOTS), "njobs": str(n)} for name, n in used),
    )


def lsload(args: list[str]) -> None:
    heading = "HOST_NAME gpuid gpu_model gpu_mode gpu_temp gpu_ecc gpu_ut gpu_mut gpu_power gpu_mtotal gpu_mused gpu_pstate gpu_status gpu_error"
    print_gpus(heading, [(host, gpu, f"0 26C 0 0% 0% 25972 {host.gib}G 564M 0 ok -") for host, gpu in each_gpu()], args)


def lshosts(args: list[str]) -> None:
    if "-gpu" in args:
        heading = "HOST_NAME gpu_id gpu_model gpu_driver gpu_factor numa_id vendor"
        print_gpus(heading, [(host, gpu, f"535.54 {host.factor} 0 {host.vendor}") for host, gpu in each_gpu()], args)
        return
    print("HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES")
    for host in cluster.hosts():
        print(f"{host.name} X86_64 Intel_EM64T 60.0 {cluster.SLOTS} 503.5G 4G Yes ({host.resources})")


def bqueues(args: list[str]) -> None:
    print_json(
        "bqueues",
        "QUEUES",
        args,
        (
            {"queue_name": name, "status": "Open:Active", "hosts": hosts}
            for name, hosts in cluster.QUEUES.items()
            if "-u" not in args or name not in cluster.FORBIDDEN
        ),
    )


def bmgroup(_: list[str]) -> None:
    print("GROUP_NAME    HOSTS                     GROUP_ADMIN\ngpuhosts      gpu1 gpu2 amd1            ( lsfadmin )")


def bparams(_: list[str]) -> None:
    for name, default in PARAMETERS.items():
        print(f"\t{name} = {setting(name, default)}")


def lsid(_: list[str]) -> None:
    print(
        f"IBM Spectrum LSF Standard {setting('STANDIN_VERSION', '10.1.0.14')}, Apr 20 2023\n\nMy cluster name is standin\nMy master name is cpu1"
    )
