#!/usr/bin/env python3
"""Prints the table in docs/performance.md from the lines of peers.py on standard input."""

import json
import sys

from base import DURATIONS, Row

LIBRARIES = ("psij", "submitit", "parsl", "ert", "slurpy")
WAYS = {"sdk": "CLI", "sdk-rest": "REST", "hpc": "`hpc`"}
# The workload, our peer, the libraries that it is compared with, and the floor.
COMPARISONS = [
    ("sweep", "sdk", LIBRARIES[:4], "raw"),
    ("sweep", "sdk-rest", LIBRARIES[:4], "raw"),
    ("sweep", "hpc", LIBRARIES[:4], "raw"),
    ("distinct", "sdk", LIBRARIES[:4], "raw"),
    ("distinct", "sdk-rest", LIBRARIES, "http"),
    ("status", "sdk", LIBRARIES[:4], "raw"),
    ("status", "sdk-rest", LIBRARIES[4:], "raw"),
    ("status-few", "sdk", LIBRARIES[:4], "raw"),
    ("status-few", "sdk-rest", LIBRARIES[4:], "raw"),
    ("latency", "sdk", LIBRARIES, "raw"),
    ("latency", "sdk-rest", LIBRARIES, "raw"),
]


def seconds(row: Row, count: int) -> float:
    """The mean delay, or the time scaled up for a peer that was given fewer jobs."""
    if row["workload"] == "latency":
        return float(sum(row[f"delay_{length}s"] for length in DURATIONS) / len(DURATIONS))
    return float(row["wall_s"] * count / row["count"])


def main() -> None:
    rows = {(row["workload"], row["peer"]): row for row in map(json.loads, sys.stdin) if "error" not in row}
    print("| Workload | Way | Ours | RPCs | MB | Best peer | Times faster | Floor | Ours / floor |")
    print("|---|---|---|---|---|---|---|---|---|")
    for workload, name, libraries, floor_name in COMPARISONS:
        ours, floor = rows.get((workload, name)), rows.get((workload, floor_name))
        peers = [rows[workload, peer] for peer in libraries if (workload, peer) in rows]
        if not (ours and floor and peers):
            continue
        best, peer = min((seconds(row, ours["count"]), row["peer"]) for row in peers)
        time, least = seconds(ours, ours["count"]), seconds(floor, ours["count"])
        cells = [
            workload,
            WAYS[name],
            f"{time * 1000:.1f} ms",
            f"{ours['rpcs']:.0f}",
            "" if workload == "latency" or name == "hpc" else f"{ours['peak_rss_mb']:.0f}",
            f"{peer} {best * 1000:.1f} ms",
            f"{best / time:.1f}",
            f"{floor_name} {least * 1000:.1f} ms, {floor['rpcs']:.0f} RPCs",
            f"{time / least:.2f}",
        ]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
