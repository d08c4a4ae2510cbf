"""Asks through each Python SDK at once, and prints what each was answered. Run with URL TIMEOUT_S."""

import asyncio
import json
import sys

import agents
import anthropic
import openai

URL, TIMEOUT_S = sys.argv[1], float(sys.argv[2])
OPENAI = openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="-", timeout=TIMEOUT_S)
ANTHROPIC = anthropic.AsyncAnthropic(base_url=URL, api_key="-", timeout=TIMEOUT_S)
agents.set_tracing_disabled(True)


def turn(text):
    return {"model": "simulated", "messages": [{"role": "user", "content": text}], "max_tokens": 2}


async def chat(text):
    return (await OPENAI.chat.completions.create(**turn(text))).choices[0].message.content


async def chat_stream(text):
    chunks = await OPENAI.chat.completions.create(**turn(text), stream=True)
    return "".join([c.choices[0].delta.content or "" async for c in chunks if c.choices])


async def responses_stream(text):
    async with OPENAI.responses.stream(model="simulated", input=text, max_output_tokens=2) as reply:
        return (await reply.get_final_response()).output_text


async def messages(text):
    return (await ANTHROPIC.messages.create(**turn(text))).content[0].text


async def messages_stream(text):
    async with ANTHROPIC.messages.stream(**turn(text)) as reply:
        return await reply.get_final_text()


async def agent(text):
    model = agents.OpenAIResponsesModel("simulated", OPENAI)
    made = agents.Agent("helper", model=model, model_settings=agents.ModelSettings(max_tokens=2))
    return (await agents.Runner.run(made, text)).final_output


async def main():
    calls = chat, chat_stream, responses_stream, messages, messages_stream, agent
    answers = await asyncio.gather(*(call(f"python {call.__name__}") for call in calls))
    print(json.dumps(answers))


asyncio.run(main())
