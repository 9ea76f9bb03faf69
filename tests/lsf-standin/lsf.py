#!/usr/bin/env python3
"""Stand-ins for LSF's commands, chosen by the name they are called by. See README.md."""

import os
import sys

import cluster
import queries
import submit


def main() -> int:
    name, args = os.path.basename(sys.argv[0]), sys.argv[1:]
    try:
        if name != "blaunch" and (cluster.HOME / "down").exists():
            raise cluster.Refusal("LSF is down. Please wait ...")
        if name in ("bkill", "bstop", "bresume", "brequeue"):
            return submit.control(name, args)
        if name in ("bsub", "blaunch"):
            return int(getattr(submit, name)(args))
        getattr(queries, name)(args)
        return 0
    except cluster.Refusal as refusal:
        print(f"{refusal}{'. Job not submitted.' if name == 'bsub' else ''}", file=sys.stderr)
        return 255


if __name__ == "__main__":
    sys.exit(main())
