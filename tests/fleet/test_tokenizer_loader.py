"""Loading a model's tokenizer files when the Hub fails, or when the model has several names."""

import hashlib

import pytest
from aiohttp import web
from huggingface_hub import constants, file_download

from tests.rig.stack import chat, until

COMMIT = "0" * 40


@pytest.fixture
async def hub(stack, tokenizer, tmp_path, monkeypatch):
    """A Hub that has the test tokenizer, and answers with `hub[name]` for the files named there."""
    statuses = {}

    async def answer(request):
        name, headers = request.match_info["name"], {"X-Repo-Commit": COMMIT}
        if name in statuses:
            return web.Response(status=statuses[name])
        if not (tokenizer / name).exists():
            return web.Response(status=404, headers={**headers, "X-Error-Code": "EntryNotFound"})
        body = (tokenizer / name).read_bytes()
        return web.Response(body=body, headers={**headers, "ETag": hashlib.sha1(body).hexdigest()})

    app = web.Application()
    app.router.add_get("/org/model/resolve/{revision}/{name:.+}", answer)
    url = await stack.serve(app)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    # The client's own retries would take half a minute.
    monkeypatch.setattr(file_download, "_DEFAULT_RETRY_ON_STATUS_CODES", ())
    monkeypatch.setattr("router.fleet.tokenizers.loader._FIRST_RETRY_S", 0.05)
    return statuses


@pytest.mark.parametrize("status", [503, 429])
async def test_a_template_that_the_hub_failed_to_give_is_asked_for_again(
    stack, hub, status, caplog
):
    hub["tokenizer_config.json"] = hub["chat_template.jinja"] = status
    router = await stack.router([await stack.replica(root="org/model")])
    await router.post(chat(1))
    assert await router.metric("fingerprint_fallbacks_total", cause="no_template") == 1
    assert "no answer on tokenizer_config.json" in caplog.text
    assert "loaded the tokenizer" not in caplog.text

    hub.clear()
    await until(lambda: "loaded the tokenizer" in caplog.text)
    await router.post(chat(2))
    reply = await router.post(chat(2))
    assert reply.predicted == reply.cached == 192
    assert await router.metric("fingerprint_fallbacks_total") == 1


async def test_a_mirrors_plain_404_means_that_a_file_is_absent(stack, hub, caplog):
    hub["special_tokens_map.json"] = hub["chat_template.jinja"] = 404
    router = await stack.router([await stack.replica(root="org/model")])
    await router.post(chat(1))
    assert await router.metric("fingerprint_fallbacks_total") == 0
    assert "loaded the tokenizer" in caplog.text


async def test_files_that_were_cached_or_known_absent_need_no_hub(stack, hub, tokenizer, caplog):
    replica = await stack.replica(root="org/model")
    first = await stack.router([replica])
    hub.update(
        dict.fromkeys(["config.json", "special_tokens_map.json", "chat_template.jinja"], 503)
    )
    hub.update(dict.fromkeys((file.name for file in tokenizer.iterdir()), 503))
    second = await stack.router([replica])
    assert second.app.fleet.models == first.app.fleet.models
    assert caplog.text.count("loaded the tokenizer") == 2


async def test_settings_apply_under_any_of_a_models_served_names(stack, tokenizer):
    async def models(request):
        cards = [{"id": name, "root": "/not/here"} for name in ("a", "b")]
        return web.json_response({"data": cards})

    async def health(request):
        return web.Response()

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.get("/health", health)])
    router = await stack.router(
        [await stack.serve(app)], models={"b": {"tokenizer": str(tokenizer)}}
    )
    assert await router.metric("tokenizer_loaded", model="a") > 0
