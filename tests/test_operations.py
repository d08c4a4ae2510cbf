"""The examples in docs/operations.md, as they are printed."""

import asyncio
import re
import ssl
import subprocess

import openai
import pytest
import yaml

from router.config.settings import Settings
from router.lab import processes
from router.telemetry.usage_prices import read_prices
from tests.rig import ROOT
from tests.rig.nginx import start_nginx
from tests.rig.stack import CHAT, MODEL, SECRET, TENANTS, TOKEN, chat, key, open_stream, until


def examples(language, page="operations"):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["operations", "usage", "tenants", "api", "configuration"])
def test_every_example_is_a_valid_config(page, tmp_path):
    assert examples("yaml", page)
    for text in examples("yaml", page):
        if text.startswith("# prices.yaml"):
            (tmp_path / "prices.yaml").write_text(text)
            assert read_prices(tmp_path / "prices.yaml")
            continue
        given = yaml.safe_load(text.replace("9f86d0...", "a" * 64))
        Settings.model_validate({"salt_secret": SECRET, "tenants": [], **given})


@pytest.mark.system
async def test_the_nginx_example_streams_passes_hang_ups_and_hides_the_tenant_header(
    stack, tmp_path
):
    async def one_token(request):
        await (await open_stream(request)).write(TOKEN)
        await asyncio.Future()

    replica, (port,) = await stack.replica(), processes.free_ports(1)
    router = await stack.router([replica], tenants=TENANTS, ingress={"addresses": "127.0.0.1"})
    certify = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
        "-out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(certify.split(), cwd=tmp_path, check=True, capture_output=True)
    (site,) = examples("nginx")
    site = site.replace("127.0.0.1:8000", router.url.removeprefix("http://"))
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}").replace(
        "/etc/nginx/tls", str(tmp_path)
    )
    await start_nginx(stack, tmp_path, site)

    url, trust = (
        f"https://127.0.0.1:{port}",
        ssl.create_default_context(cafile=tmp_path / "cert.pem"),
    )
    for headers, status in ((key("acme"), 200), ({"X-Warmroute-Tenant": "acme"}, 401)):
        body = chat(1, padding="x" * (2 << 20) * (status == 200))
        async with stack.http.post(url + CHAT, json=body, headers=headers, ssl=trust) as reply:
            assert reply.status == status
    replica.fault, http = one_token, openai.DefaultAsyncHttpxClient(verify=trust)
    async with openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key="acme-key", http_client=http
    ) as sdk:
        stream = await sdk.completions.create(model=MODEL, prompt="air", stream=True)
        assert await anext(stream) and replica.open_requests == 1
        await stream.close()
    await until(lambda: replica.open_requests == 0)
