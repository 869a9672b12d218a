"""Tuning on a real Dask scheduler and real workers, all on loopback."""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import tilewright as tw
from tilewright.tools.tuning import cluster as cluster_module

DASK = [sys.executable, "-m", "dask"]
QUIET = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Dask:
    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self, *arguments, **env):
        output = (self.folder / f"dask{len(self.processes)}.txt").open("w")
        with output:
            command = [*DASK, *map(str, arguments), *QUIET]
            self.processes.append(subprocess.Popen(command, stderr=output, cwd=self.folder, env=os.environ | env))
        return self.processes[-1]

    def scheduler(self, *options):
        self.start("scheduler", "--port", "0", "--scheduler-file", path := self.folder / "scheduler.json", *options)
        end = time.monotonic() + 60
        while not (path.exists() and path.read_text().strip().endswith("}")):
            assert time.monotonic() < end
            time.sleep(0.1)
        self.address = json.loads(path.read_text())["address"]
        return self.address

    def worker(self, resource, *options, **env):
        """With two threads, so that only its resource holds it to one trial at a time."""
        plain = ["--nthreads", "2", "--no-nanny", "--local-directory", self.folder]
        process = self.start("worker", self.address, "--resources", f"{resource}=1", *plain, *options, **env)
        return process, self.folder / f"dask{len(self.processes) - 1}.txt"

    def registered(self, *arguments, **env):
        (process, output), end = self.worker(*arguments, **env), time.monotonic() + 60
        while "Registered to" not in output.read_text():
            assert time.monotonic() < end, output.read_text()
            time.sleep(0.1)
        return process


@pytest.fixture
def dask(tmp_path, planted):
    cluster = Dask(tmp_path)
    yield cluster
    for process in cluster.processes:
        process.kill()
        process.wait()


def listening(process):
    return [c.laddr for c in psutil.Process(process).net_connections() if c.status == psutil.CONN_LISTEN]


def test_workers_may_join_and_die_while_it_runs(dask, layer, log, lines, tmp_path, caplog):
    address, traces = dask.scheduler(), {name: tmp_path / f"{name}.trace" for name in ("first", "late", "odd", "other")}
    first = dask.registered("slow", PLANTED_TRACE=str(traces["first"]), PLANTED_HARDWARE="A Board")
    dask.worker("cuda", PLANTED_TRACE=str(traces["other"]))
    stage, sockets = [0], []

    def built(name):
        return [line.split() for line in traces[name].read_text().splitlines()] if traces[name].exists() else []

    def meddle(progress):
        if stage[0] == 0 and progress.trials >= 2:
            dask.registered("slow", PLANTED_TRACE=str(traces["odd"]), PLANTED_HARDWARE="Another Board")
            dask.registered("slow", PLANTED_TRACE=str(traces["late"]), PLANTED_HARDWARE="A Board")
            stage[0] = 1
        elif stage[0] == 1 and len(built("late")) >= 3:
            sockets.extend(listening(os.getpid()))
            first.kill()
            stage[0] = 2

    options = {"budget": 200, "trials": 50, "sizes": {"rows": 8}, "threads": 1, "search": "random"}
    result = tw.tune(layer, "slow", log=log, cluster=address, progress=meddle, **options)
    assert (stage, sockets, result.trials, result.kernels[0].config["repeats"]) == ([2], [], 50, 1)
    assert set(result.outcomes) <= {"timed", "confirmed"}
    assert {record["device"]["name"] for record in lines()} == {"A Board"}
    assert built("odd") == built("other") == []
    assert "it has slow:" in caplog.text
    assert "on Another Board" in caplog.text
    for name in ("first", "late"):
        spans = sorted((float(start), float(end)) for _, start, end in built(name))
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
    assert {where.ip for process in dask.processes if process.poll() is None for where in listening(process.pid)} == {
        "127.0.0.1"
    }


@pytest.mark.long
def test_a_crash_on_a_worker_costs_one_trial(dask, layer, log):
    address, worker = dask.scheduler(), dask.registered("board")
    options = {"budget": 200, "sizes": {"rows": 8}, "threads": 1, "trial_limit": 8}
    result = tw.tune(layer, "faulty", log=log, cluster=address, resource="board", **options)
    assert result.kernels[0].template == "faulty/dense/honest"
    assert {"crashed", "timeout", "wrong"} <= set(result.outcomes)
    assert worker.poll() is None


def test_tls_as_the_manual_sets_it_up(dask, layer, log, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "tuning.md").read_text()
    subprocess.run(re.search(r"```sh\n(openssl.*?)```", manual, re.DOTALL)[1], shell=True, cwd=tmp_path, check=True)

    def files(name):
        return [
            f"--tls-ca-file={tmp_path}/ca.pem",
            f"--tls-cert={tmp_path}/{name}.pem",
            f"--tls-key={tmp_path}/{name}.key",
        ]

    address = dask.scheduler("--protocol", "tls", *files("scheduler"))
    dask.registered("planted", *files("board"))
    command = [sys.executable, "-m", "tilewright", "tune", layer, "-t", "planted", "--log", log, "--cluster", address]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, address[:6], log.exists()) == (1, "tls://", False)
    assert refused.stderr.startswith("error: cannot reach a Dask scheduler")
    done = subprocess.run([*command, *files("laptop"), "--budget", "30"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "repeats=1 " in done.stdout


def test_a_cluster_that_cannot_serve_is_an_error(dask, layer, log, lines, monkeypatch):
    monkeypatch.setattr(cluster_module, "_JOIN_S", 1)
    monkeypatch.setattr(cluster_module, "_CONNECT_S", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for address in (f"127.0.0.1:{silent.getsockname()[1]}", "", "pigeon://loft"):
            with pytest.raises(tw.Error, match="cannot reach a Dask scheduler"):
                tw.tune(layer, log=log, cluster=address)
    monkeypatch.setattr(cluster_module, "_CONNECT_S", 10)  # A scheduler that has just started may be slow to answer.
    address = dask.scheduler()
    with pytest.raises(tw.Error, match=r"has no worker with the resource 'cpu'.*--resources cpu=1"):
        tw.tune(layer, log=log, cluster=address)
    dask.registered("slow")
    with pytest.raises(tw.Error, match=r"no worker of .* can serve: unknown target 'abacus'"):
        tw.tune(layer, "abacus", log=log, cluster=address, resource="slow")
    assert not log.exists()
    with pytest.raises(tw.Error, match=r"the scheduler at .* is lost.*The trials so far are in the log"):
        tw.tune(layer, "slow", log=log, cluster=address, progress=lambda p: p.trials == 2 and dask.processes[0].kill())
    assert len(lines()) >= 2
