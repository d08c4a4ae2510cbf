"""What users install: the wheel, a git URL and the image."""

import json
import subprocess
import tomllib
import urllib.request

import pytest
from packaging.requirements import Requirement

from router.lab import processes
from router.lab.engine.scheduler import EngineSpec
from tests.rig import ROOT, TOOLS
from tests.rig.stack import CHAT, chat


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.strip()


def test_the_images_pins_meet_the_projects_bounds():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = {
        r.name: next(iter(r.specifier)).version
        for r in map(Requirement, filter(None, (x.partition("#")[0].strip() for x in lines)))
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for need in map(Requirement, project["dependencies"] + extras["otel"] + extras["picker"]):
        assert pins[need.name] in need.specifier


@pytest.mark.system
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_outside_the_checkout_and_runs_the_demo(source, tmp_path):
    package = f"git+file://{ROOT}"
    if source == "wheel":
        run("uv", "build", "--wheel", "--out-dir", tmp_path, ROOT)
        package = next(tmp_path.glob("*.whl"))
    run("uv", "venv", tmp_path / "venv")
    run("uv", "pip", "install", "-p", tmp_path / "venv", package)
    assert "Token reuse" in run(
        tmp_path / "venv/bin/warmroute", "demo", "--seconds", 1, cwd=tmp_path
    )


@pytest.mark.system
def test_the_image_builds_on_another_base_and_serves_as_a_plain_user(tmp_path, tokenizer):
    base = TOOLS / "debian-base"
    if not (base / ".complete").exists():
        run("rm", "-rf", "--one-file-system", base)
        packages = "python3,python3-venv,python-is-python3,ca-certificates"
        run("debootstrap", "--variant=minbase", f"--include={packages}", "bookworm", base)
        (base / ".complete").touch()
    storage = (
        "--root",
        tmp_path / "root",
        "--runroot",
        tmp_path / "run",
        "--storage-driver",
        "vfs",
    )
    buildah = ("env", "BUILDAH_ISOLATION=chroot", "buildah", *storage)
    certificates = (
        "/etc/ssl/certs/ca-certificates.crt"  # the host's, in case a proxy signs for PyPI
    )
    try:
        container = run(*buildah, "from", "scratch")
        run(*buildah, "add", container, base, "/")
        run(*buildah, "add", container, certificates, certificates)
        run(
            *buildah,
            "config",
            "--env",
            "PATH=/usr/bin:/bin",
            "--env",
            f"PIP_CERT={certificates}",
            container,
        )
        run(*buildah, "commit", "--rm", container, "localhost/base")
        run(
            *buildah,
            "bud",
            "--pull=never",
            "--build-arg",
            "BASE=localhost/base",
            "-t",
            "localhost/app",
            ROOT,
        )
        config = json.loads(run(*buildah, "inspect", "localhost/app"))["OCIv1"]["config"]
        inside = (*buildah, "run", run(*buildah, "from", "--pull-never", "localhost/app"), "--")
        assert run(*inside, "id", "-u") == "65532"

        replica_port, port, admin_port = processes.free_ports(3)
        with processes.sim_replicas(tokenizer, [replica_port], EngineSpec()) as replica:
            flags = (
                "--host",
                "127.0.0.1",
                "--port",
                port,
                "--admin-port",
                admin_port,
                "--replica",
                replica.url,
            )
            with processes.child(
                [*inside, *config["Entrypoint"], *config["Cmd"], *flags]
            ) as router:
                processes.wait_until_ok(f"{processes.local_url(admin_port)}/readyz", router)
                request = urllib.request.Request(
                    processes.local_url(port) + CHAT, json.dumps(chat(1)).encode()
                )
                with urllib.request.urlopen(request) as reply:
                    assert json.load(reply)["choices"]
    finally:
        run("rm", "-rf", "--one-file-system", tmp_path / "root")
