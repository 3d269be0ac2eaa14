"""The verdict file."""

import errno
import json
import os
import threading
import time
from contextlib import ExitStack

import filelock
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_amd_kernels.dispatch import fingerprint
from comfyui_amd_kernels.dispatch.freezes import in_flight
from comfyui_amd_kernels.dispatch.store import Store
from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.dispatch.verdicts import Trial
from comfyui_amd_kernels.kernels.gpu import gpu_of
from comfyui_amd_kernels.ops import peers

pytestmark = pytest.mark.windows

KEY = {"arch": "gfx1151", "triton": "3.7.1"}
SUBJECT = ("apply_rope", "bfloat16", "triton")
TRIAL = Trial("passed", "", {"1 rows": (0.5, 1.0, 4.0)}, {"small": (0.25, 0.125)})
FORMAT_1 = """{"format": 1, "key": {"arch": "gfx1151", "triton": "3.7.1"}, "trials": [{"op": "apply_rope",
"dtype": "bfloat16", "candidate": "triton", "outcome": "passed", "reason": "", "errors": {"1 rows": [0.5, 1, 4]},
"times": {"small": [0.25, 0.125]}, "shape": null}]}"""


def record(store, subject=SUBJECT):
    while True:
        with store.locked() as ours:
            if ours:
                return store.record(subject, TRIAL)


def test_format_1_opens_and_is_what_is_written(tmp_path):
    store = Store(tmp_path, KEY)
    assert record(store)
    assert json.loads(store.path.read_text()) == json.loads(FORMAT_1)
    store.path.write_text(FORMAT_1)
    assert Store(tmp_path, KEY).trials() == {SUBJECT: TRIAL}


def test_every_part_of_the_fingerprint_keys_the_verdicts(tmp_path, device):
    key = fingerprint.fingerprint(gpu_of(device))
    assert set(key) == {"gpu", "arch", "slot", "driver", "torch", "triton", "kitchen", "kernels"} and all(key.values())
    record(Store(tmp_path, key))
    assert Store(tmp_path, key).trials()
    assert not any(Store(tmp_path, key | {part: "other"}).trials() for part in key)


def test_an_edited_kernel_changes_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "ROOT", tmp_path)
    (tmp_path / "kernels").mkdir()
    hashes = set()
    for source in ("a", "b"):
        (tmp_path / "kernels" / "rope.py").write_text(source)
        hashes.add(fingerprint.versions()["kernels"])
    assert len(hashes) == 2


@pytest.mark.parametrize(
    "content",
    [
        "",
        "\0" * 99,
        "[]",
        "[" * 100000,
        FORMAT_1[:150],
        FORMAT_1.replace('"format": 1', '"format": 2'),
        FORMAT_1.replace("3.7.1", "3.8.0"),
        FORMAT_1.replace("passed", "maybe"),
        *(FORMAT_1.replace("0.25", time) for time in ("0", "-1", "NaN", "null", '"fast"')),
    ],
    ids=range(13),
)
def test_a_corrupt_file_is_no_verdict_and_is_replaced(tmp_path, content):
    store = Store(tmp_path, KEY)
    store.path.write_text(content)
    assert store.trials() == {}
    assert record(store) and Store(tmp_path, KEY).trials() == {SUBJECT: TRIAL}


@settings(derandomize=True, deadline=None)
@given(st.integers(0, len(FORMAT_1)), st.integers(0, 9), st.binary(max_size=4))
def test_no_damage_stops_a_decision(tmp_path_factory, at, cut, junk):
    store = Store(tmp_path_factory.getbasetemp(), KEY)
    store.path.write_bytes(FORMAT_1[:at].encode() + junk + FORMAT_1[at + cut :].encode())
    assert "eager" in store.verdict(OPS["apply_rope"], torch.bfloat16).fastest_first("small").names


@pytest.mark.parametrize("obstacle", ["a read-only folder", "a file for a folder", "a folder for the file"])
def test_where_nothing_can_be_written_trials_last_in_memory(tmp_path, obstacle):
    store = Store(tmp_path / "verdicts", KEY)
    if obstacle == "a file for a folder":
        store.path.parent.touch()
    elif obstacle == "a folder for the file":
        store.path.mkdir(parents=True)
    else:
        store.path.parent.mkdir(0o500)
        if os.access(store.path.parent, os.W_OK):
            pytest.skip("this user may write anywhere")
    with in_flight(store.freezes.new_mark(), [SUBJECT], "a case"):
        pass
    assert not record(store)
    assert store.trials() == {SUBJECT: TRIAL}


def test_concurrent_writers_lose_nothing_and_readers_see_whole_files(tmp_path):
    def write(writer):
        store = Store(tmp_path, KEY)
        for op in range(60):
            record(store, (str(op), "float16", str(writer)))

    record(Store(tmp_path, KEY))
    writers = [threading.Thread(target=write, args=(writer,)) for writer in range(3)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert SUBJECT in Store(tmp_path, KEY).trials()
    assert len(Store(tmp_path, KEY).trials()) == 181


def left_behind(store, content, restarted):
    """By a process that has gone."""
    mark = store.freezes.new_mark()
    mark = mark.with_name(mark.name.replace(f".{os.getpid()}.", ".4000000."))
    mark.write_text(content if isinstance(content, str) else json.dumps(content))
    if restarted:
        os.utime(mark, (psutil.boot_time() - 60,) * 2)
    return mark


MARK = {"subjects": [SUBJECT], "case": "tiny"}
UPDATED = KEY | {"triton": "3.8.0", "kernels": "new", "driver": "new", "slot": "1"}


def test_an_unreadable_mark_is_dropped(tmp_path):
    mark = left_behind(store := Store(tmp_path, KEY), '{"subjects": [["apply_ro', restarted=True)
    assert store.trials() == {} and not mark.exists()


def test_a_freeze_outlasts_every_update_on_that_card_alone_until_it_is_retried(tmp_path):
    left_behind(Store(tmp_path, KEY), MARK, restarted=True)
    assert (
        Store(tmp_path, UPDATED).trials()[SUBJECT].outcome == Store(tmp_path, KEY).trials()[SUBJECT].outcome == "froze"
    )
    assert (
        "triton" not in Store(tmp_path, UPDATED).verdict(OPS["apply_rope"], torch.float16).fastest_first("small").names
    )
    assert not Store(tmp_path, KEY | {"gpu": "another"}).trials()
    record(Store(tmp_path, UPDATED))
    assert Store(tmp_path, UPDATED).trials() == {SUBJECT: TRIAL} and not Store(tmp_path, KEY).trials()


@pytest.mark.parametrize(
    ("events", "frozen"),
    [
        ("kill kill kill", False),
        ("stall", False),
        ("stall stall", True),
        ("stall pass stall", False),
        ("stall elsewhere", False),
    ],
)
def test_without_a_restart_a_mark_counts_only_for_the_same_stall_twice(tmp_path, events, frozen):
    marks = {"kill": MARK, "stall": MARK | {"stalled": True}, "elsewhere": MARK | {"stalled": True, "case": "other"}}
    for event in events.split():
        store = Store(tmp_path, KEY)
        if event == "pass":
            store.freezes.acquit([SUBJECT], "tiny")
        else:
            left_behind(store, marks[event], restarted=False)
        store.trials()
    assert bool(Store(tmp_path, KEY).trials()) == frozen and not list(tmp_path.glob("*.in-flight"))


def test_a_stop_on_windows_and_a_later_shutdown_are_no_freeze(tmp_path):
    left_behind(Store(tmp_path, KEY), MARK | {"stalled": True}, restarted=True)  # the first mark went with its process
    assert not Store(tmp_path, KEY).trials()


def test_where_locks_do_not_work_a_live_mark_is_left_alone(tmp_path, monkeypatch):
    def no_locks(*args, **kwargs):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "_acquire", no_locks)
    store = Store(tmp_path, KEY)
    for _ in range(2):
        with in_flight(mark := store.freezes.new_mark(), [SUBJECT], "tiny") as note_stall:
            note_stall()
            assert Store(tmp_path, KEY).trials() == {} and mark.exists()
    assert record(store) and Store(tmp_path, KEY).trials() == {SUBJECT: TRIAL}


def test_a_mark_that_someone_is_reading_blames_nobody_after_a_restart(tmp_path):
    store = Store(tmp_path, KEY)
    with ExitStack() as reading, in_flight(mark := store.freezes.new_mark(), [SUBJECT], "tiny") as note_stall:
        note_stall()
        (stalled,) = set(tmp_path.glob("*.in-flight")) - {mark}
        reading.enter_context(stalled.open())
    for left in tmp_path.glob("*.in-flight"):  # as on Windows
        assert not left.read_bytes()
        os.utime(left, (psutil.boot_time() - 60,) * 2)
    assert Store(tmp_path, KEY).trials() == {}


def test_the_freezes_of_release_0_2_are_carried_over_but_not_against_stocks_floor(tmp_path):
    card = {"gpu": "AMD Radeon RX 6800", "arch": "gfx1030"}
    entry = json.loads(FORMAT_1)["trials"][0] | {"outcome": "froze", "errors": {}, "times": {}, "reason": "it stopped"}
    trials = [entry | {"candidate": name} for name in ("triton", "hip", "eager", "reference")]
    trials.append(entry | {"op": "adaln", "outcome": "failed"})
    old = {"format": 1, "key": card | {"kernels": "0.2.0's"}, "trials": trials}
    (file := tmp_path / "gfx1030-0123456789abcdef.json").write_text(json.dumps(old))
    (tmp_path / "gfx1030-fedcba9876543210.json").write_text("damaged")
    for name, op, age in (("aaaaaaaa", "int8_linear", psutil.boot_time() - 60), ("bbbbbbbb", "conv", time.time())):
        (mark := file.with_suffix(f".{name}.in-flight")).write_text(json.dumps([op, "float16", "triton"]))
        os.utime(mark, (age, age))
    frozen = {SUBJECT, ("apply_rope", "bfloat16", "hip"), ("int8_linear", "float16", "triton")}
    assert set(Store(tmp_path, card).trials()) == frozen
    assert not Store(tmp_path, card | {"gpu": "AMD Radeon RX 6900 XT"}).trials()

    record(Store(tmp_path, card))  # as `check --retry` does
    assert {subject for subject, trial in Store(tmp_path, card).trials().items() if trial.failed} == frozen - {SUBJECT}
    assert json.loads(file.read_text()) == old


def test_times_against_another_peer_do_not_count(tmp_path, monkeypatch):
    store = Store(tmp_path, KEY)
    for op in ("attention", "conv", "apply_rope"):
        record(store, (op, "bfloat16", "triton"))

    def kept(**changes):
        monkeypatch.setattr(peers, "current", peers.Peers(environment={peers.AOTRITON: "1"}, **changes))
        return [op for op in ("attention", "conv", "apply_rope") if store.verdict(OPS[op], torch.bfloat16).trials]

    assert kept() == ["attention", "conv", "apply_rope"]
    assert kept(attention="attention_sub_quad") == ["conv", "apply_rope"]
    assert kept(miopen=True) == kept(kitchen_conv=True) == ["attention", "apply_rope"]
    assert kept(cards=("gfx1036", "gfx1100")) == ["attention"]
