"""A real control plane, in a network namespace of our own: EndpointSlices refuse loopback."""

import contextlib
import ctypes
import json
import os
import secrets
import subprocess
import time

from tests.rig.programs import program

API = "https://127.0.0.1:19003"
POD_NETWORK = "198.51.100"
POD_IPV6 = "2001:db8::11"

_NEW_NETWORK = 0x40000000
_ETCD, _ETCD_PEER = "http://127.0.0.1:19001", "http://127.0.0.1:19002"


@contextlib.contextmanager
def own_network():
    """Moves this thread, and what it starts, to a namespace with no way out. Needs root."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        if libc.unshare(_NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        try:
            for command in (
                "link set lo up",
                f"addr add {POD_NETWORK}.1/24 dev lo",
                f"addr add {POD_IPV6}/128 dev lo",
            ):
                subprocess.run(["ip", *command.split()], check=True)
            yield
        finally:
            libc.setns(home.fileno(), _NEW_NETWORK)


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.token = folder, secrets.token_hex(16)
        self.authority = folder / "apiserver.crt"
        self._env = {**os.environ, "KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def start(self):
        for name in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm"):
            program(name)  # while the network can still be reached
        self.enter_context(own_network())
        subprocess.run(["openssl", "genrsa", "-out", self.folder / "sa.key", "2048"], check=True)
        (self.folder / "tokens").write_text(f"{self.token},admin,1,system:masters\n")
        self._spawn(
            f"etcd --data-dir db --listen-client-urls {_ETCD} --advertise-client-urls {_ETCD} "
            f"--listen-peer-urls {_ETCD_PEER} --initial-advertise-peer-urls {_ETCD_PEER} "
            f"--initial-cluster default={_ETCD_PEER}"
        )
        self.kubectl(
            "config",
            "set-cluster",
            "t",
            f"--server={API}",
            f"--certificate-authority={self.authority}",
        )
        self.kubectl("config", "set-credentials", "t", f"--token={self.token}")
        self.kubectl("config", "set-context", "t", "--cluster=t", "--user=t")
        self.kubectl("config", "use-context", "t")
        self.start_api()
        self._spawn(
            "kube-controller-manager --kubeconfig kubeconfig --secure-port=0 --leader-elect=false "
            "--controllers=endpointslice,serviceaccount,deployment,replicaset"
        )
        self.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}})
        return self

    def start_api(self):
        self._api = self._spawn(
            f"kube-apiserver --etcd-servers={_ETCD} --bind-address=127.0.0.1 --secure-port=19003 "
            "--advertise-address=127.0.0.1 --cert-dir=. --endpoint-reconciler-type=none "
            f"--token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer={API} "
            "--service-account-key-file=sa.key --service-account-signing-key-file=sa.key "
            "--service-cluster-ip-range=192.0.2.0/24 --feature-gates=WatchList=false"
        )
        deadline = time.monotonic() + 90
        while self.run("kubectl", "get", "--raw", "/readyz").returncode:
            assert time.monotonic() < deadline, (self.folder / "kube-apiserver.log").read_text()[
                -2000:
            ]
            time.sleep(0.3)

    def stop_api(self):
        self._api.kill()
        self._api.wait()

    def namespace(self, name):
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        )
        return name

    def run(self, name, *arguments, input=None):
        command = [program(name), *map(str, arguments)]
        return subprocess.run(
            command, input=input, env=self._env, capture_output=True, text=True, timeout=120
        )

    def kubectl(self, *arguments, input=None):
        return self._without_warning(self.run("kubectl", *arguments, input=input))

    def helm(self, *arguments):
        return self._without_warning(self.run("helm", *arguments))

    def apply(self, manifest, *options):
        text = manifest if isinstance(manifest, str) else json.dumps(manifest)
        return self.kubectl("apply", "--warnings-as-errors", "-f", "-", *options, input=text)

    def account_folder(self, folder, namespace, account, *token_options):
        """What the kubelet mounts for a service account."""
        folder.mkdir(parents=True, exist_ok=True)
        token = self.kubectl("create", "token", account, "-n", namespace, *token_options)
        (folder / "token").write_text(token)
        (folder / "namespace").write_text(namespace)
        (folder / "ca.crt").write_bytes(self.authority.read_bytes())
        return folder

    @staticmethod
    def _without_warning(result):
        assert result.returncode == 0 and not result.stderr, result.stdout + result.stderr
        return result.stdout

    def _spawn(self, line):
        name, *arguments = line.split()
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                [program(name), *arguments], cwd=self.folder, stdout=log, stderr=log
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process
