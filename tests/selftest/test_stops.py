"""A program that is stopped while its child tests. Only a restart of the machine, or a repeat, makes that a freeze."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from .altered import Program, alter, is_running, launches, wait_for, with_cases

pytestmark = pytest.mark.windows
posix = pytest.mark.skipif(os.name == "nt", reason="needs signals and fork")

_CHECK = """
import runpy, sys
runpy.run_path(sys.argv[1] + "/__init__.py")["load_package"]()
from comfyui_amd_kernels.cli import main
from comfyui_amd_kernels.dispatch import store
store._cache_folder = lambda: store.Path(sys.argv[2])
main.main(["check", "--op", "apply_rope"])
"""


@pytest.fixture
def root(tmp_path):
    return alter(tmp_path, "Hangs", "Right")


@contextmanager
def hanging(root):
    """Another program, whose child hangs in a launch. Gives its processes, itself first."""
    earlier = len(launches(root))
    with subprocess.Popen([sys.executable, "-c", _CHECK, root, root.parent / "verdicts"], cwd=root.parent) as program:
        try:
            wait_for(lambda: launches(root)[earlier:])
            yield (tree := [psutil.Process(program.pid), *psutil.Process(program.pid).children(recursive=True)])
        finally:
            program.kill()
    wait_for(lambda: not any(is_running(process.pid) for process in tree))


def stalled_mark(root):
    def look():
        return [mark for mark in root.parent.rglob("*.stalled.in-flight") if mark.stat().st_size]

    return wait_for(look)[0]


def kill_all(tree):
    """None of them sees another's end, as under `taskkill /T /F`."""
    for stop in (psutil.Process.suspend, psutil.Process.kill):
        for process in tree:
            with suppress(psutil.Error):
                stop(process)


@pytest.mark.parametrize("how", ["a kill of the program", pytest.param("SIGHUP to all", marks=posix)])
def test_the_child_never_outlives_the_program_and_leaves_no_mark(root, device, how):
    with hanging(root) as tree:
        assert not Program(root, device).trials()  # its mark is on disk, but its owner is alive
        for process in tree[::-1] if how == "SIGHUP to all" else ():
            process.send_signal(signal.SIGHUP)
    assert not list(root.parent.rglob("*.in-flight")) and not Program(root, device).trials()


def test_a_kill_of_every_process_blames_nobody_until_the_same_stall_is_killed_again(root, device):
    for outcomes in ({}, {"Hangs": "froze"}):
        with hanging(root) as tree:
            stalled_mark(root)
            kill_all(tree)
        assert {name: trial.outcome for name, trial in Program(root, device).trials().items()} == outcomes


def test_a_freeze_is_not_repeated_after_a_restart_and_an_update(root, device):
    with hanging(root) as tree:
        stalled = stalled_mark(root)
        kill_all(tree)
    # Windows deletes the first mark with its process, which a machine that stops does not.
    mark = stalled.with_name(stalled.name.replace(".stalled", ""))
    if not mark.exists():
        mark.write_text(stalled.read_text().replace("true", "false"))
    for each in (mark, stalled):
        os.utime(each, (psutil.boot_time() - 60,) * 2)
    with open(root / "kernels" / "rope.py", "a") as source:
        print("# a later release", file=source)
    with Program(root, device) as restarted:
        assert restarted.call(scope=restarted.scope("triton")).implementation == "Right"
        assert restarted.service.test_again()
        wait_for(lambda: not restarted.service.status()["testing_again"])
        assert (restarted.trials()["Hangs"].outcome, restarted.trials()["Right"].outcome) == ("froze", "passed")
    assert [launch["plan"] for launch in launches(root)].count("Hangs") == 1


@posix
@pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has a GPU cannot fork")
def test_random_kills_and_shortages_bar_nothing_and_break_no_call(tmp_path, pytestconfig):
    blows = 60 if pytestconfig.getoption("--brief") else 200
    root = alter(tmp_path, "Right", extra=with_cases(3))
    script = [sys.executable, Path(__file__).with_name("chaos.py"), root, str(blows)]
    seen = json.loads(subprocess.check_output(script, cwd=tmp_path).splitlines()[-1])
    assert (seen["barred"], seen["raised"]) == ([], [])
    assert seen["blows"] == blows and seen["in a launch"] >= blows // 10 and seen["verdicts"] >= blows // 20
