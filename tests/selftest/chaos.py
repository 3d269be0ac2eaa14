"""Kills, starves and restarts a program in its self-test, at seeded random moments. Run as: chaos.py PACK BLOWS

Every program, keeper and worker is a real process that runs the pack's own code. They are forked from this one, which
has imported torch already: starting them afresh would take half an hour. The last line printed is what was seen.
"""

import gc
import importlib
import json
import os
import random
import resource
import runpy
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
import torch

root, blows = Path(sys.argv[1]), int(sys.argv[2])
runpy.run_path(str(root / "__init__.py"))["load_package"]()


def module(name):
    return importlib.import_module(f"comfyui_amd_kernels.{name}")


keeper, worker, service = module("children.keeper"), module("selftest.worker"), module("selftest.service")
store, decide, scopes = module("dispatch.store"), module("dispatch.decide"), module("dispatch.scope")
folder, op = root.parent / "verdicts", module("dispatch.table").OPS["apply_rope"]
gpu = module("kernels.gpu").gpu_of(torch.device("cpu"))
call = op.cases[0].build(module("ops.sample").Sample(gpu.device, torch.bfloat16))
(exact, _), key = module("ops.reference").formula(op.problem(**call)), module("dispatch.fingerprint").fingerprint(gpu)
module("selftest.supervisor").STEP_SECONDS.update(
    dict.fromkeys(("start", "preflight", "build", "compile", "run", "time"), 2)
)
module("selftest.backlog").FIRST_PAUSE = 0
store.keep_in(folder)


class Forked(subprocess.Popen):
    def _execute_child(self, args, *rest):
        read_in, write_in, read_out, write_out, read_error, write_error = rest[9:15]
        self.pid, self._child_created = os.fork(), True
        if self.pid:
            return self._close_pipe_fds(read_in, write_in, read_out, write_out, read_error, write_error)
        try:
            for number, descriptor in enumerate((read_in, write_out, write_error)):
                if descriptor >= 0:
                    os.dup2(descriptor, number)
            os.closerange(3, 1024)
            if args[1].endswith("keeper.py"):
                keeper.main(*args[2:])
            else:
                sys.stdin = open(0)  # noqa: SIM115
                sys.stdin.buffer.readline()
                worker.serve()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def program():
    """Samples until the op has its verdict."""
    os.setsid()
    subprocess.Popen = Forked
    service.start()
    try:
        for _ in range(2):
            with scopes.Scope().active():
                assert (decide.run(op, call)[0] - exact).norm() < 0.01 * exact.norm()
        service.stop()
    except Exception:
        with open(folder.with_name("raised"), "a") as log:
            log.write(traceback.format_exc())
    os._exit(0)


def each(processes, action):
    for process in processes:
        with suppress(psutil.Error):
            action(process)


def limit(process, which, value):
    process.rlimit(which, (value, resource.getrlimit(which)[1]))


def kill_all(tree):
    each(tree, psutil.Process.suspend)
    each(tree, psutil.Process.kill)


def hold_up(tree):
    """Now and then for longer than a step may take."""
    each(victims := draw.sample(tree[1:], 1), psutil.Process.suspend)
    time.sleep(2.5 if draw.random() < 0.1 else 0.1)
    each(victims, psutil.Process.resume)


BLOWS = (
    kill_all,
    kill_all,
    hold_up,
    lambda tree: each(tree[::-1], lambda process: process.send_signal(signal.SIGHUP)),
    lambda tree: each([draw.choice(tree)], psutil.Process.kill),
    lambda tree: each([draw.choice(tree)], psutil.Process.terminate),
    lambda tree: each(tree[2:], lambda process: limit(process, resource.RLIMIT_AS, 2**20)),
    lambda tree: each(tree[2:], lambda process: limit(process, resource.RLIMIT_NOFILE, 0)),
    lambda tree: each(tree, lambda process: limit(process, resource.RLIMIT_FSIZE, 0)),
)

# Whatever a first test imports is imported here, once.
task, rehearsal = module("selftest.task").Task(op, torch.bfloat16), worker.Worker()
task.launches(gpu, "Right", task.checks())
rehearsal.start(**module("selftest.peers").for_child(gpu))
rehearsal.preflight()
rehearsal.build(op.name, "bfloat16", task.checks()[0])
for name in ("eager", "Right"):
    rehearsal.compile(name)
    rehearsal.run(name, None)
with store.store_for(gpu).locked():
    gc.freeze()

draw, seen = random.Random(0), {"blows": 0, "in a launch": 0, "verdicts": 0, "barred": []}
while seen["blows"] < blows:
    if not (pid := os.fork()):
        program()
    tree = [psutil.Process(pid)]
    at_work = draw.random() < 0.8  # or else while the child starts
    while tree[0].status() != psutil.STATUS_ZOMBIE and (
        len(tree) < 3 or (at_work and not any(folder.glob("*.in-flight")))
    ):
        time.sleep(0.005)
        if len(tree) < 3:
            tree[1:] = tree[0].children(recursive=True)
    time.sleep(draw.uniform(0, 0.15))
    if len(tree) == 3 and tree[0].status() != psutil.STATUS_ZOMBIE:
        seen["blows"] += 1
        seen["in a launch"] += any(folder.glob("*.in-flight"))
        draw.choice(BLOWS)(tree)
    os.waitpid(pid, 0)
    each(tree[1:], psutil.Process.kill)
    after = store.Store(folder, key)
    seen["barred"] += [f"{subject}: {trial.reason}" for subject, trial in after.trials().items() if trial.failed]
    if not after.verdict(op, torch.bfloat16).untested:
        seen["verdicts"] += 1
        after.path.unlink(missing_ok=True)
raised = folder.with_name("raised")
print(json.dumps(seen | {"raised": [raised.read_text()] if raised.exists() else []}))
