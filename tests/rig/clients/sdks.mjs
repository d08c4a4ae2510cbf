// Asks through each Node SDK at once, and prints what each was answered. Run with URL TIMEOUT_S.
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";
import { Agent, setGlobalDispatcher } from "undici";

const [url, timeout] = [process.argv[2], 1000 * process.argv[3]];
// fetch's own limits on silence are half of the SDKs' timeout, and are scaled with it.
setGlobalDispatcher(new Agent({ headersTimeout: timeout / 2, bodyTimeout: timeout / 2 }));
const openai = new OpenAI({ baseURL: `${url}/v1`, apiKey: "-", timeout });
const anthropic = new Anthropic({ baseURL: url, apiKey: "-", timeout });
const turn = (name) => ({ model: "simulated", messages: [{ role: "user", content: `node ${name}` }], max_tokens: 2 });

const answers = await Promise.all([
  openai.chat.completions.create(turn("chat")).then((reply) => reply.choices[0].message.content),
  openai.chat.completions.stream(turn("chat_stream")).finalContent(),
  openai.responses.stream({ model: "simulated", input: "node responses_stream", max_output_tokens: 2 })
    .finalResponse().then((reply) => reply.output[0].content[0].text),
  anthropic.messages.create(turn("messages")).then((reply) => reply.content[0].text),
  anthropic.messages.stream(turn("messages_stream")).finalText(),
]);
console.log(JSON.stringify(answers));
