"""Real kills, real contention and real write errors."""

import json
import os
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tunespace import TunespaceError
from tunespace.store.records import Key, Record
from tunespace.store.store import Store

KEY = Key("f", "t", "d")
WRITER = """
import sys
from tunespace.store.records import Key, Record
from tunespace.store.store import Store
with Store(sys.argv[1], writable=True) as store:
    store.add_workload("f", "name", 1.0, "{}")
    store.add_space("s", "t", {"target": {"name": "host"}})
    for i in range(int(sys.argv[3])):
        store.add(Key("f", "t", "d"), Record(f"{sys.argv[2]}/{i}", "x", "s", "ok", 1.0), "recipe" * 1000)
        print(f"{sys.argv[2]}/{i}", flush=True)
"""
TUNER = """
import sys
import tunespace as ts
from tunespace.operations.tune import search_options, tune_tasks
space, say = ts.resolve(), lambda task, record: print(record.candidate if record else "open", flush=True)
options = search_options(space, {"trials": sys.argv[2], "trials_per_iteration": 2})
tune_tasks(ts.list_tasks("matmul:64x64x64:f32"), space, options, db=sys.argv[1], observer=say)
"""


def start(script, *arguments, **keywords):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **keywords)


def stored(db):
    with Store(db) as store:
        return [x.candidate for _, x in store.history()]


def test_a_writer_killed_at_fifty_random_moments_keeps_what_it_reported(db):
    rng, reported = random.Random(0), []
    for turn in range(50):
        writer = start(WRITER, db, turn, 10**6)
        reported.append(writer.stdout.readline().strip())
        time.sleep(rng.uniform(0, 0.02))
        writer.kill()
        reported += writer.stdout.read().split("\n")[:-1]
        writer.communicate()
        assert set(reported) <= set(stored(db))
    assert sqlite3.connect(db).execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_killed_search_leaves_no_worker_and_resumes_without_measuring_again(db):
    """Each kill costs a start of TVM. Set KILLS=50 for the long form."""
    rng, reported, kills = random.Random(0), [], int(os.environ.get("KILLS", 3))
    for _ in range(kills):
        tuner = start(TUNER, db, 10**6)
        assert tuner.stdout.readline() == "open\n"
        time.sleep(rng.uniform(0, 3))
        family = psutil.Process(tuner.pid).children(recursive=True)
        tuner.kill()
        reported += tuner.stdout.read().split()
        tuner.communicate()
        _, alive = psutil.wait_procs(family, timeout=20)
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                assert process.status() == psutil.STATUS_ZOMBIE
        assert set(reported) <= set(stored(db))
    budget = len(stored(db)) + 3
    reported += start(TUNER, db, budget).communicate()[0].split()[1:]
    assert len(set(reported)) == len(reported)
    assert len(stored(db)) == budget


def test_ctrl_c_ends_with_the_best_so_far(db):
    command = [
        sys.executable,
        "-m",
        "tunespace",
        "tune",
        "matmul:64x64x64:f32",
        "--trials=9999",
        f"--db={db}",
        "--json",
    ]
    tuner = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    assert "trial 1" in tuner.stderr.readline()
    os.killpg(tuner.pid, signal.SIGINT)
    out, errors = tuner.communicate(timeout=60)
    assert (tuner.returncode, "Traceback" in errors) == (130, False)
    with Store(db) as store:
        assert json.loads(out)["tasks"][0]["best"]["seconds"] >= store.summaries()[0].best_seconds > 0


def test_eight_processes_on_one_store_lose_nothing(db):
    writers = [start(WRITER, db, name, 40) for name in range(8)]
    assert [x.communicate()[1] for x in writers] == [""] * 8
    assert len(set(stored(db))) == 320


def test_a_full_disk_is_named_and_loses_no_record(db):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    out, errors = start(WRITER, db, "a", 10**6, preexec_fn=small_disk).communicate()
    assert "check the free space" in errors.splitlines()[-1]
    assert stored(db) == out.split() != []


def test_a_read_only_store_is_read_and_refused_for_writing(db):
    start(WRITER, db, "a", 3).communicate()
    db.chmod(0o444)
    before = db.read_bytes()
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    done = subprocess.run([*as_a_user, sys.executable, "-c", WRITER, db, "b", "1"], capture_output=True, text=True)
    assert "it is read-only" in done.stderr
    assert subprocess.run([*as_a_user, sys.executable, "-m", "tunespace", "db", "list", "--db", db]).returncode == 0
    assert db.read_bytes() == before


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[:4096] + bytes(len(x) - 4096)])
def test_a_damaged_store_is_named_and_left_untouched(db, damage):
    start(WRITER, db, "a", 50).communicate()
    db.write_bytes(damaged := damage(db.read_bytes()))
    with pytest.raises(TunespaceError, match="it is damaged"), Store(db, writable=True) as store:
        store.add(KEY, Record("b", "x", "s", "ok", 1.0), "")
    assert db.read_bytes() == damaged


def test_a_strangers_trigger_does_not_run(db):
    start(WRITER, db, "a", 1).communicate()
    sqlite3.connect(db).executescript("CREATE TRIGGER t AFTER INSERT ON records BEGIN DELETE FROM records; END")
    with pytest.raises(TunespaceError, match="has triggers or views"):
        Store(db, writable=True)


def test_a_merge_that_fails_half_way_adds_nothing(cli, tmp_path):
    for name in ("tunespace", "good", "bad"):
        start(WRITER, tmp_path / f"{name}.db", name, 50).communicate()
    whole = (tmp_path / "bad.db").read_bytes()
    (tmp_path / "bad.db").write_bytes(whole[:4096] + bytes(len(whole) - 4096))
    assert "bad.db: it is damaged" in cli("db", "merge", "good.db", "bad.db", status=2).stderr
    assert len(stored(tmp_path / "tunespace.db")) == 50
