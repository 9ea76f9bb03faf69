"""count_signals.py NAME: makes NAME.ready, waits for a signal, and writes all that came within a second to NAME."""

import os
import select
import signal
import sys
import time
from pathlib import Path

name = sys.argv[1] + os.environ.get("SLURM_PROCID", "") + os.environ.get("HPC_TASK_RANK", "")

# Python may merge calls of a handler, but it writes a byte to this pipe for every delivery.
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for number in signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGALRM, signal.SIGTERM, signal.SIGXCPU, 40:
    signal.signal(number, lambda *_: None)

Path(name + ".ready").write_text(str(os.getpid()))
select.select([reader], [], [], 200)
time.sleep(1)
Path(name).write_text(" ".join(str(number) for number in os.read(reader, 99)))
