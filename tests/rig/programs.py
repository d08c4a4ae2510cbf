"""Finds a program on PATH, or installs it from conda-forge without root."""

import asyncio
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from tests.rig import TOOLS

_PACKAGES = {
    "redis-server": "redis-server",
    "redis-cli": "redis-server",
    "valkey-server": "valkey-server",
    "helm": "kubernetes-helm",
    "kubectl": "kubernetes-client=1.34",
    "kube-apiserver": "kubernetes-server=1.34",
    "kube-controller-manager": "kubernetes-server=1.34",
    "etcd": "etcd",
    "traefik": "traefik=3",
    "nginx": "nginx",
    "node": "nodejs",
}


@cache
def program(name):
    if found := shutil.which(name):
        return found
    package = _PACKAGES[name]
    prefix = TOOLS / package.partition("=")[0]
    if not (prefix / "bin" / name).exists():
        with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
            thread.submit(asyncio.run, _install(package, prefix)).result()
    return str(prefix / "bin" / name)


async def _install(package, prefix):
    from rattler import VirtualPackage, install, solve

    print(f"installing {package} into {prefix}", file=sys.stderr)
    records = await solve(["conda-forge"], [package], virtual_packages=VirtualPackage.detect())
    await install(records, os.fspath(prefix), show_progress=False)
