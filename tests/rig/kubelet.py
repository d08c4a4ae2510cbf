"""Stands in for the kubelet: runs each pod as a process on an address of its own.

A router gets its pod's own arguments, variables, volumes and service-account token. Only what a
container and cluster DNS would provide is replaced: paths, the bind address and Redis's name.
"""

import asyncio
import base64
import contextlib
import itertools
import os
import ssl
import subprocess
import sys
import time
from pathlib import Path

import aiohttp

from tests.rig.kubernetes import API, POD_NETWORK
from tests.rig.programs import program

REDIS_ADDRESS = f"{POD_NETWORK}.9"


class Kubelet:
    def __init__(self, cluster, namespace, tokenizer):
        self._cluster, self._namespace, self._tokenizer = cluster, namespace, tokenizer
        self._addresses = (f"{POD_NETWORK}.{n}" for n in itertools.count(20))
        self._pods = {}
        self.exit_codes = {}
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=cluster.authority))
        )

    async def api(self, path, method="GET", body=None, group="api/v1"):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._cluster.token}", "Content-Type": kind}
        url = f"{API}/{group}/namespaces/{self._namespace}/{path}"
        async with self._http.request(
            method, url, json=body, headers=headers, raise_for_status=True
        ) as reply:
            return await reply.json()

    async def ready_addresses(self, service):
        path = f"endpointslices?labelSelector=kubernetes.io/service-name={service}"
        slices = (await self.api(path, group="apis/discovery.k8s.io/v1"))["items"]
        return [
            e["addresses"][0]
            for s in slices
            for e in s["endpoints"] or ()
            if e["conditions"]["ready"]
        ]

    async def run(self):
        async with self._http, asyncio.TaskGroup() as tasks:
            while True:
                for pod in (await self.api("pods"))["items"]:
                    name = pod["metadata"]["name"]
                    if name not in self._pods:
                        self._pods[name] = asyncio.Event()
                        tasks.create_task(self._run_pod(name, pod["spec"], self._pods[name]))
                    if "deletionTimestamp" in pod["metadata"]:
                        self._pods[name].set()
                await asyncio.sleep(0.2)

    async def _run_pod(self, name, spec, deleted):
        (container,) = spec["containers"]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "n1"}}
        await self.api(f"pods/{name}/binding", "POST", binding)
        address = REDIS_ADDRESS if container["name"] == "redis" else next(self._addresses)
        command, env = await self._command(name, spec, container, address)
        with (self._cluster.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(map(str, command), env=env, stdout=log, stderr=log)
        try:
            while not deleted.is_set() and not await self._is_ready(container, address):
                assert process.poll() is None, (self._cluster.folder / f"{name}.log").read_text()
                await asyncio.sleep(0.1)
            # A Deployment's minReadySeconds counts from this time.
            since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            ready = {"type": "Ready", "status": "True", "lastTransitionTime": since}
            status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}],
                      "conditions": [ready]}  # fmt: skip
            await self.api(f"pods/{name}/status", "PATCH", {"status": status})
            await deleted.wait()
            if hook := container.get("lifecycle", {}).get("preStop"):
                stopping = await asyncio.create_subprocess_exec(*hook["exec"]["command"])
                assert await stopping.wait() == 0
            process.terminate()
            while process.poll() is None:
                await asyncio.sleep(0.1)
            self.exit_codes[name] = process.returncode
            await self.api(f"pods/{name}?gracePeriodSeconds=0", "DELETE")
        finally:
            process.kill()
            process.wait()

    async def _command(self, name, spec, container, address):
        env = {}
        for variable in container.get("env", ()):
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                data = (await self.api(f"secrets/{source['name']}"))["data"]
                variable["value"] = base64.b64decode(data[source["key"]]).decode()
            env[variable["name"]] = variable["value"]
        if container["name"] == "vllm":
            port = container["ports"][0]["containerPort"]
            return [
                sys.executable,
                "-m",
                "router.lab.engine.fleet",
                self._tokenizer,
                port,
                "--host",
                address,
            ], {}
        if container["name"] == "redis":
            env["PATH"] = f"{Path(program('redis-server')).parent}:{os.defpath}"
            ours = ("--bind", address, "--dir", self._cluster.folder)
            return [*container["command"], *container["args"], *ours], env

        root = self._cluster.folder / name

        def inside(text):
            text = text.replace("/etc/warmroute", f"{root}/etc/warmroute")
            return text.replace("//warmroute-redis:", f"//{REDIS_ADDRESS}:")

        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            volume, folder = volumes[mount["name"]], root / mount["mountPath"].lstrip("/")
            folder.mkdir(parents=True)
            files = {}
            if "configMap" in volume:
                files = (await self.api(f"configmaps/{volume['configMap']['name']}"))["data"]
            elif "secret" in volume:
                data = (await self.api(f"secrets/{volume['secret']['secretName']}"))["data"]
                files = {file: base64.b64decode(text).decode() for file, text in data.items()}
            elif "projected" in volume:
                account = (folder, self._namespace, spec["serviceAccountName"])
                await asyncio.to_thread(self._cluster.account_folder, *account)
                env["WARMROUTE_KUBERNETES__SERVICE_ACCOUNT_DIR"] = str(folder)
            for file, text in files.items():
                (folder / file).write_text(inside(text))
        env |= {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": API.rpartition(":")[2],
        }
        return [
            sys.executable,
            "-m",
            "router",
            *map(inside, container["args"]),
            "--host",
            address,
        ], env

    async def _is_ready(self, container, address):
        probe = container["readinessProbe"]
        check = probe.get("httpGet") or probe["tcpSocket"]
        port = next(p["containerPort"] for p in container["ports"] if p["name"] == check["port"])
        with contextlib.suppress(OSError, aiohttp.ClientError):
            if "path" not in check:
                (await asyncio.open_connection(address, port))[1].close()
                return True
            async with self._http.get(f"http://{address}:{port}{check['path']}") as reply:
                return reply.status == 200
        return False
