"""What a continuation checks before it trusts a replica. Here every character is a token."""

import json

import pytest

from router.proxy.resume.continuation import Continuation
from router.proxy.resume.original import Original
from router.proxy.resume.progress import CannotResume, ChatProgress

PROMPT = "Q: Go. A:"


class Scripted:
    """Each of `answers` is the choices that one request streams."""

    def __init__(self, *answers, shown=lambda text: text):
        self.answers, self.shown, self.asked = list(answers), shown, []

    async def ask(self, path, fields):
        if path == "/detokenize":
            return {"prompt": "".join(map(chr, fields["tokens"]))}
        text = fields.get("prompt", PROMPT)
        for answer in fields.get("messages", ())[1:]:
            text += f"<think>{answer['reasoning']}</think>" if "reasoning" in answer else ""
            text += self.shown(answer["content"])
        return {"tokens": list(map(ord, text))}

    async def stream(self, path, fields):
        self.asked.append(fields)
        for choice in self.answers.pop(0):
            yield {"choices": [choice]}


def said(text):
    return [{"delta": {"content": text}, "finish_reason": "stop"}]


async def rest_of(sent, replica, prompt_tokens=None, **sampling):
    original = Original({"messages": [{"role": "user", "content": "Go."}]}, sampling, {}, 100)
    progress = ChatProgress([{"id": "a", "choices": [{"delta": sent}]}], False)
    events = Continuation(original, progress, replica).events(prompt_tokens, None)
    chunks = b"".join([data async for data in events]).split(b"data: ")[1:-1]
    deltas = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
    return [delta for delta in deltas if any(delta.values())]


async def test_a_space_that_the_template_strips_is_not_sent_twice():
    replica = Scripted(said(" two"), shown=str.strip)
    assert await rest_of({"content": "One "}, replica) == [{"content": "two"}]


@pytest.mark.parametrize(
    ("replica", "prompt_tokens", "cause"),
    [
        (Scripted(said("two")), len(PROMPT) + 1, "another rendering"),
        (Scripted(said("self"), shown=str.strip), None, "another continuation"),
        (Scripted([{"delta": {"reasoning": "Hm"}}]), None, "reasoning after its text"),
    ],
)
async def test_a_rest_that_does_not_follow_the_text_is_refused(replica, prompt_tokens, cause):
    with pytest.raises(CannotResume, match=cause):
        await rest_of({"content": "One "}, replica, prompt_tokens)


async def test_a_template_that_changes_the_text_after_reasoning_is_refused():
    replica = Scripted(said(" two"), shown=lambda text: text + "<end>")
    with pytest.raises(CannotResume, match="a template that changes"):
        await rest_of({"reasoning": "Hm", "content": "One"}, replica)


async def test_the_bounds_on_length_count_what_has_been_sent():
    await rest_of({"content": "One"}, replica := Scripted(said(" two")), min_tokens=10)
    assert (replica.asked[0]["min_tokens"], replica.asked[0]["max_tokens"]) == (7, 97)


async def test_an_answer_that_is_cut_in_its_reasoning_goes_on_to_its_text():
    thought = [{"text": "m.", "finish_reason": "stop", "stop_reason": "</think>"}]
    replica = Scripted(thought, said("One"))
    assert await rest_of({"reasoning": "H"}, replica) == [{"reasoning": "m."}, {"content": "One"}]
    assert "".join(map(chr, replica.asked[0]["prompt"])) == f"{PROMPT}<think>H"
    assert replica.asked[1]["messages"][-1]["reasoning"] == "Hm."
