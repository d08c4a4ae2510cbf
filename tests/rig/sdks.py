"""The four generation APIs, called through the official SDKs."""

import anthropic
import openai

from tests.rig.stack import MODEL

APIS = ("chat", "completions", "responses", "messages")


class Sdks:
    def __init__(self, stack, url, key="acme-key", trust=True, **options):
        options = {"api_key": key, "max_retries": 0, **options}
        self.openai = openai.AsyncOpenAI(
            base_url=f"{url}/v1",
            http_client=openai.DefaultAsyncHttpxClient(verify=trust),
            **options,
        )
        self.anthropic = anthropic.AsyncAnthropic(
            base_url=url, http_client=anthropic.DefaultAsyncHttpxClient(verify=trust), **options
        )
        stack.push_async_callback(self.openai.close)
        stack.push_async_callback(self.anthropic.close)

    async def call(self, api, text="air", tokens=1, model=MODEL, **fields):
        turns = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}
        create, given = {
            "chat": (self.openai.chat.completions.create, turns),
            "completions": (self.openai.completions.create, {"prompt": text, "max_tokens": tokens}),
            "responses": (
                self.openai.responses.create,
                {"input": text, "max_output_tokens": tokens},
            ),
            "messages": (self.anthropic.messages.create, turns),
        }[api]
        return await create(model=model, **given, **fields)
