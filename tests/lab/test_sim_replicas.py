import json
import signal
import socket
import subprocess
import sys

import pytest

from router.lab import processes

pytestmark = pytest.mark.slow


def two_ports_in_a_row():
    while True:
        (port,) = processes.free_ports(1)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port + 1))
            except OSError:
                continue
        return port


def test_simulated_replicas_on_fixed_ports_can_be_routed_to_and_benched(warmroute, tmp_path):
    port = two_ports_in_a_row()
    urls = [processes.local_url(port), processes.local_url(port + 1)]
    command = [sys.executable, "-m", "router", "sim-replicas", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as fleet:
        try:
            line = next(line for line in fleet.stdout if line.startswith("warmroute serve"))
            assert line.split()[3::2] == urls
            taken = warmroute("sim-replicas", "--port", port, expect=2).stderr
            assert f"cannot listen on {port}: Address already in use" in taken
            with processes.router(urls) as router:
                options = ("--requests", 40, "--rate", 20, "--out", tmp_path / "run")
                warmroute("bench", router.url, "--admin-url", router.admin_url, *options)
        finally:
            fleet.send_signal(signal.SIGINT)
    run = json.loads((tmp_path / "run").read_text())
    assert run["summary"]["token_reuse"] > 0 and not run["summary"]["failures"]
    assert (run["manifest"]["replicas"], fleet.returncode) == (2, 0)
