"""Sets up an environment and runs the tests in it. Arguments go to pytest, with paths from the checkout's root."""

import os
import sys

from environment import ROOT, prepare_for_tests, run

MOST_PROCESSES = 4  # each may start a ComfyUI server

if __name__ == "__main__":
    python = prepare_for_tests()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes would compile torch anew
    workers = ("-n", str(min(os.cpu_count() or 1, MOST_PROCESSES)), "--dist", "loadfile", "--no-loadscope-reorder")
    sys.exit(run(python, "-m", "pytest", *workers, *sys.argv[1:], cwd=ROOT))
