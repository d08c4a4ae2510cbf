"""Real Redis and Valkey servers on loopback."""

import contextlib
import signal
import socket
import subprocess
import time

import redis

from router.lab.processes import free_ports
from tests.rig.programs import program


class RedisServer(contextlib.AbstractContextManager):
    def __init__(self, folder, *options, name="redis-server", config=None, port_option="--port"):
        (self.port,) = free_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, protocol=2)
        folder = folder / f"redis{self.port}"
        folder.mkdir()
        self._command = [program(name)]
        if config:
            (folder / "redis.conf").write_text(config)
            self._command.append(folder / "redis.conf")
        self._command += ["--bind", "127.0.0.1", "--dir", folder, port_option, self.port, *options]
        if "--sentinel" not in options:
            self._command += ["--save", ""]
        self.start()

    def start(self):
        self.process = subprocess.Popen(map(str, self._command), stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.02)
        raise RuntimeError(f"{self._command} exited")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __exit__(self, *_):
        self.client.close()
        self.kill()
