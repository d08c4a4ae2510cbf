"""What a release shows to the outside, read in the same way when it is recorded and when it is tested."""

import contextlib
import json

import typer
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from router.cli import app
from tests.rig.stack import chat, key

# A response id names its replica, so these cannot take whichever port is free.
PORTS = (23550, 23551)
RESPONSES = "/v1/responses"


def command(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def leaves(tree, path=""):
    """A nested document as dotted paths and their values."""
    if not isinstance(tree, dict | list) or not tree:
        return {path: tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    found = (leaves(branch, f"{path}.{name}".lstrip(".")) for name, branch in branches)
    return {name: value for group in found for name, value in group.items()}


def flags(group=None, prefix=""):
    """Each command's arguments and options, and the variables that stand for them."""
    found = {}
    for name, child in (group or typer.main.get_command(app)).commands.items():
        if hasattr(child, "commands"):
            found |= flags(child, f"{name} ")
        else:
            names = ([*p.opts, *p.secondary_opts, p.envvar] for p in child.params)
            found[prefix + name] = [spelling for each in names for spelling in each if spelling]
    return found


def settings(folder):
    with contextlib.chdir(folder):
        shown = command("check-config", "config.yaml", "--show", env={"ACME_KEY": "env-key"})
    return {k: value for k, value in leaves(json.loads(shown.stdout)).items() if value is not None}


async def metrics(router):
    """Each metric's type, then its labels."""
    labels = {family.name: family._labelnames for family in router.app.metrics.collect()}
    page = (await router.admin("/metrics")).body.decode()
    return {
        family.name: [family.type, *labels.get(family.name, ())]
        for family in text_string_to_metric_families(page)
    }


async def replicas(stack):
    return [await stack.replica(port) for port in PORTS]


async def salt(router, fleet):
    served = await router.post(chat("air"), headers=key("acme"))
    (replica,) = (replica for replica in fleet if replica.name == served.replica)
    return json.loads(replica.seen[-1][2])["cache_salt"]
