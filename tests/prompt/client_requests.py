"""Requests in the shapes that Claude Code, Codex and the SDKs send. The wording is our own."""

import json
from pydoc_data.topics import topics

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"

RULES = " ".join(topics["assignment"].split()[:90])
SOURCE = 'def area(w, h):\n\t"""Größe <b> & 面积"""\n\treturn w * h  # 12345\n'
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Where the file is"},
        "lines": {"type": "integer", "description": "How many lines", "default": 20},
        "mode": {"type": "string", "enum": ["text", "hex"], "description": "How to show it"},
        "skip": {"type": "array", "items": {"type": "string"}, "description": "Names to leave out"},
    },
    "required": ["path"],
    "additionalProperties": False,
}
ARGUMENTS = {"path": "größe.py", "lines": 3}
READ = {"name": "read_file", "description": "Shows a file's lines.", "parameters": SCHEMA}
FIND = {**READ, "name": "find_file", "description": "Finds files by name."}
CACHED = {"cache_control": {"type": "ephemeral"}}
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=a81f2;"


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def texts(*parts, kind="text", **more):
    return [{"type": kind, "text": part, **more} for part in parts]


SYSTEM, ASK = says("system", RULES), says("user", "What does größe.py do? ")
ANSWER, THANKS = says("assistant", "It multiplies.\n"), says("user", "谢谢。Anything else?")


def chat_requests():
    def call(call_id, arguments=json.dumps(ARGUMENTS)):  # noqa: B008
        function = {"name": "read_file", "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def result(call_id, content=SOURCE, **more):
        return says("tool", content, tool_call_id=call_id, **more)

    tools = [{"type": "function", "function": function} for function in (READ, FIND)]
    calls = says("assistant", None, tool_calls=[call("call00001")])
    dumped = {"refusal": None, "annotations": None, "audio": None, "function_call": None}
    streamed = {"index": 0, "type": "function", **call("call00001")}
    return {
        "refusal": {"messages": [ASK, says("assistant", None, refusal="No."), THANKS]},
        "one question": {"messages": [ASK]},
        "long question": {"messages": [says("user", f"{SOURCE}{RULES} ひらがな 👩‍👧 привет")]},
        "turns": {"messages": [SYSTEM, ASK, ANSWER, THANKS]},
        "parts": {"messages": [says("system", texts(RULES, "")), says("user", texts("A", "B"))]},
        "marked parts": {"messages": [says("user", texts("A", "B", **CACHED), name="ann")]},
        "developer": {"messages": [says("developer", texts(RULES, "Be brief.")), ASK]},
        "late developer": {"messages": [SYSTEM, ASK, ANSWER, says("developer", "Stop."), THANKS]},
        "billing line": {"messages": [says("system", f"{BILLING}\n{RULES}"), ASK]},
        "tools": {"messages": [SYSTEM, ASK], "tools": tools},
        "bare tools": {
            "messages": [ASK],
            "tools": [
                {"type": "function", "function": {"name": "now", "strict": True}},
                {"type": "function", "function": READ, "defer_loading": True},
            ],
            "tool_choice": "none",
        },
        "tool call": {"messages": [SYSTEM, ASK, calls, result("call00001")], "tools": tools},
        "dumped reply": {
            "messages": [
                ASK,
                says("assistant", "", **dumped, tool_calls=[streamed], reasoning_content="Read."),
                result("call00001", texts(SOURCE, "end"), name="read_file"),
                says("assistant", "It multiplies.", **dumped, tool_calls=[], reasoning="Seen."),
                THANKS,
            ],
            "tools": tools,
        },
        "parallel calls": {
            "messages": [
                ASK,
                says("assistant", "Both.", tool_calls=[call("call00001"), call("call00002", "")]),
                result("call00001"),
                result("call00002", ""),
            ],
            "tools": tools,
        },
        "no thinking": {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}},
        "unset options": {
            "messages": [ASK],
            "chat_template_kwargs": {"enable_thinking": None, "thinking": "auto"},
        },
        "effort": {"messages": [SYSTEM, ASK], "reasoning_effort": "high"},
        "continued": {
            "messages": [ASK, says("assistant", "It ")],
            "add_generation_prompt": False,
            "continue_final_message": True,
        },
        "documents": {"messages": [ASK], "documents": [{"title": "Rules", "text": RULES}]},
    }


def messages_requests():
    def use(name, call_id):
        return {"type": "tool_use", "id": call_id, "name": name, "input": ARGUMENTS}

    def result(call_id, content):
        return {"type": "tool_result", "tool_use_id": call_id, "content": content, **CACHED}

    read, find = (
        {"name": f["name"], "description": f["description"], "input_schema": SCHEMA}
        for f in (READ, FIND)
    )
    system = [*texts(BILLING), *texts("You write code.", RULES, **CACHED)]
    thought = {"type": "thinking", "thinking": "I should read it.", "signature": "c2ln"}
    reference = {"type": "tool_reference", "tool_name": "find_file"}
    deferred = [read, {**find, "defer_loading": True}]
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "find_file"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "read_file"}},
    ]
    return {
        "turns": {"system": RULES, "messages": [ASK, ANSWER, THANKS], "tools": []},
        "agent": {
            "system": system,
            "tools": [read, {**find, **CACHED}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "messages": [
                says("user", texts("<note>Tests pass.</note>", "What does it do?")),
                says("assistant", [thought, *texts("Looking."), use("read_file", "toolu0001")]),
                says("user", [result("toolu0001", SOURCE), *texts("Go on.")]),
            ],
        },
        "inline system": {"messages": [ASK, ANSWER, says("system", texts("Be brief.")), THANKS]},
        "thinking disabled": {"messages": [ASK], "thinking": {"type": "disabled"}},
        "thinking between tools": {"messages": [ASK], "thinking": {"type": "between_tools"}},
        "deferred tools": {
            "tools": deferred,
            "messages": [
                ASK,
                says("assistant", [use("read_file", "toolu0001")]),
                says("user", [result("toolu0001", [*texts("Found one."), reference])]),
            ],
        },
        "changed tools": {
            "tools": deferred,
            "messages": [ASK, ANSWER, says("system", changes), THANKS],
        },
    }


def responses_requests():
    def item(role, *parts):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", **says(role, texts(*parts, kind=kind))}

    def call(**more):
        arguments = json.dumps(ARGUMENTS)
        return {"type": "function_call", "call_id": "call00001", "arguments": arguments, **more}

    read, find = ({"type": "function", "strict": False, **f} for f in (READ, FIND))
    output = {"type": "function_call_output", "call_id": "call00001", "output": SOURCE}
    thought = {"type": "reasoning", "summary": [], "content": texts("Read.", kind="reasoning_text")}
    namespace = {"type": "namespace", "name": "files", "description": "Files", "tools": [find]}
    patch = {"call_id": "call00002", "name": "patch"}
    custom = {"type": "custom", "name": "patch", "description": "Edits a file."}
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /.*/'}
    search = {"type": "tool_search", "execution": "client"}
    searched = {"call_id": "call00003", "execution": "client", "status": "completed"}
    parts = texts("Task: ", "read it.", kind="input_text")
    from_agent = {"type": "agent_message", "author": "/a", "recipient": "/b", "content": parts}
    added = [find, {**namespace, "tools": [read]}, {**read, "description": "Shows it."}]
    more_tools = {"type": "additional_tools", "role": "developer", "tools": added}
    return {
        "text": {"instructions": RULES, "input": "Why?", "reasoning": {"effort": "low"}},
        "agent": {
            "instructions": RULES,
            "tools": [read, find],
            "input": [
                item("developer", "You may read files.", "Ask before writing."),
                item("user", "<folder>/src</folder>"),
                item("user", "What does it do?"),
                thought,
                item("assistant", "Looking."),
                call(name="read_file"),
                output,
            ],
        },
        "namespaces": {
            "tools": [read, namespace],
            "input": [ASK, call(name="find_file", namespace="files"), output, ANSWER, THANKS],
        },
        "custom tools": {
            "tools": [{"type": "custom", "name": "patch", "description": "Edits a file."}],
            "input": [
                ASK,
                {"type": "custom_tool_call", **patch, "input": SOURCE},
                {"type": "custom_tool_call_output", "call_id": "call00002", "output": "Done."},
            ],
        },
        "grammar": {"tools": [{**custom, "format": grammar}], "input": [ASK]},
        "custom tools in a namespace": {
            "tools": [{**namespace, "tools": [custom]}],
            "input": [ASK],
        },
        "tool search": {
            "tools": [read, search],
            "input": [
                ASK,
                {"type": "tool_search_call", **searched, "arguments": {"query": "find"}},
                {"type": "tool_search_output", **searched, "tools": [find, namespace, custom]},
            ],
        },
        "tool search, not yet used": {"tools": [read, search], "input": [ASK]},
        "agent message": {"input": [ASK, ANSWER, from_agent]},
        "additional tools": {"tools": [read, namespace], "input": [more_tools, ASK]},
        "hosted tools": {"tools": [{"type": "web_search"}], "input": [ASK]},
        "unfinished": {"input": [ASK, {**item("assistant", "It "), "status": "in_progress"}]},
    }


REQUESTS = {
    f"{path.rpartition('/')[2]}: {name}": (path, {"model": "m", **required, **body})
    for path, required, bodies in (
        (CHAT, {}, chat_requests()),
        (MESSAGES, {"max_tokens": 16}, messages_requests()),
        (RESPONSES, {}, responses_requests()),
    )
    for name, body in bodies.items()
}
