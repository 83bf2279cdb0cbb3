"""Raw requests, since our own client wouldn't send most of these."""

import base64
import copy

import httpx
import pytest

from stackllm import Anthropic, InvalidRequestError
from stackllm.middleware import ToolLoop, default_layers
from stackllm.testing import Simulator, call, forever, say, think
from tests.testing.vendors import ask, both_modes, client_for, post, weather

TURN = think("Hm.") + think(redacted=True) + call("weather", city="Oslo") + call("weather")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
CLOSED = SCHEMA | {"additionalProperties": False}


class Service:
    """A valid second request of a tool loop, for a test to spoil."""

    headers = None

    def __init__(self, **options):
        self.simulator = Simulator(TURN, forever("Done."), **options)
        self.body = copy.deepcopy(self.opening)
        self.continue_from(self.send().json())

    def send(self):
        return post(self.simulator, self.path, self.body, self.headers)

    def refusal(self):
        reply = self.send()
        assert (reply.status_code, self.simulator.call_count) == (400, 1)
        error = reply.json()["error"]
        assert self.shape.items() <= error.items()
        return error["message"]


class Messages(Service):
    path = "/v1/messages"
    headers = {"anthropic-version": "2023-06-01"}  # noqa: RUF012
    shape = {"type": "invalid_request_error"}  # noqa: RUF012
    opening = {  # noqa: RUF012
        "model": "claude-opus-5-6",
        "max_tokens": 2000,
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "messages": [{"role": "user", "content": "Hi"}],
    }

    def continue_from(self, reply):
        self.turn = reply["content"]
        self.results = [{"type": "tool_result", "tool_use_id": b["id"]} for b in self.turn[2:]]
        self.messages = self.body["messages"]
        self.messages.append({"role": "assistant", "content": self.turn})
        self.messages.append({"role": "user", "content": self.results})


class Chat(Service):
    path = "/v1/chat/completions"
    shape = {"type": "invalid_request_error", "param": None}  # noqa: RUF012
    opening = {"model": "gpt-5", "messages": [{"role": "user", "content": "Hi"}]}  # noqa: RUF012

    def continue_from(self, reply):
        self.turn = reply["choices"][0]["message"]
        self.messages = self.body["messages"]
        self.messages.append(self.turn)
        for made in self.turn["tool_calls"]:
            self.messages.append({"role": "tool", "tool_call_id": made["id"], "content": "18"})


class Generate(Service):
    path = "/v1beta/models/gemini-3-pro:generateContent"
    shape = {"code": 400, "status": "INVALID_ARGUMENT"}  # noqa: RUF012
    opening = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}  # noqa: RUF012

    def continue_from(self, reply):
        content = reply["candidates"][0]["content"]
        self.turn = content["parts"]
        self.results = [{"functionResponse": {"name": "weather", "response": {"t": 18}}}] * 2
        self.messages = self.body["contents"]
        self.messages += [content, {"role": "user", "parts": self.results}]


def field(**fields):
    return lambda s: s.body.update(fields)


def native(schema):
    return field(output_config={"format": {"type": "json_schema", "schema": schema}})


def strict(schema, name="n"):
    described = {"name": name, "schema": schema, "strict": True}
    return field(response_format={"type": "json_schema", "json_schema": described})


def declare(**declaration):
    return field(tools=[{"functionDeclarations": [declaration]}])


def new_version(s):
    s.headers = {"anthropic-version": "2026-10-21"}
    s.body["top_k"] = 5


def takes(**fields):
    return lambda s: s.body["tools"][0].update(fields)


def function(parameters, **fields):
    return field(
        tools=[{"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}]
    )


def with_property(schema, name="n"):
    return {"type": "object", "properties": {name: schema}}


def many(count, schema):
    return CLOSED | {"properties": {f"f{i}": schema for i in range(count)}}


def cited_beside_native_output(s):
    native(CLOSED)(s)
    s.results.append({"type": "search_result", "citations": {"enabled": True}})


def media_in_a_result(s):
    s.results[0]["functionResponse"]["parts"] = [{"inlineData": {"data": "eA=="}}]


def at(host, spoil):
    return lambda s: (setattr(s, "headers", {"host": host}), spoil(s))


def on(model, spoil):
    return lambda s: (setattr(s, "path", s.path.replace("gemini-3", model)), spoil(s))


HINT, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
JSON_SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
JSON_OUTPUT = {"responseMimeType": "application/json"}
FORCED = {"functionCallingConfig": {"mode": "ANY"}}
MIXED = [{"functionDeclarations": [{"name": "f"}]}, {"googleSearch": {}}]
LEVEL = {"thinkingConfig": {"thinkingLevel": "HIGH"}}
TEXT = {"type": "text", "text": "x"}
BUDGET = {"type": "enabled", "budget_tokens": 1024}
DROP_BLOCK = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
REFUSED = [
    (Messages, field(thinking=DROP_BLOCK), "block_binding: Extra inputs"),
    (Messages, lambda s: s.body.pop("max_tokens"), "max_tokens: Field required"),
    (Messages, field(max_tokens="9"), "valid integer"),
    (Messages, field(messages=[]), "at least one message"),
    (Messages, field(seed=1), "seed: Extra inputs"),
    (Messages, field(temperature=1.5), "temperature: range"),
    (Messages, new_version, "top_k: is not supported"),
    (Messages, lambda s: setattr(s, "headers", {}), "header is required"),
    (Messages, lambda s: setattr(s, "headers", {"anthropic-version": "1"}), "not a valid version"),
    (Messages, lambda s: s.messages.pop(1), "unexpected `tool_use_id`"),
    (Messages, lambda s: s.results.pop(), "without `tool_result`"),
    (Messages, lambda s: s.messages.pop(), "without `tool_result`"),
    (Messages, lambda s: s.results.insert(0, TEXT), "without `tool_result`"),
    (Messages, lambda s: s.results.append(s.results[0]), "a single result"),
    (Messages, lambda s: s.results[0].update(is_error=True), "cannot be empty"),
    (Messages, lambda s: s.turn.append(s.turn[2]), "ids must be unique"),
    (Messages, lambda s: s.turn[2].update(id="a.b"), "should match pattern"),
    (Messages, lambda s: s.turn[2].update(input="{}"), "valid dictionary"),
    (Messages, lambda s: s.turn[0].pop("signature"), "signature: Field required"),
    (Messages, lambda s: s.turn[0].update(signature=None), "Invalid `signature`"),
    (Messages, lambda s: s.turn[0].update(signature="x" + s.turn[0]["signature"][1:]), "Invalid"),
    (Messages, lambda s: s.turn[0].update(thinking="Ha."), "Invalid `signature`"),
    (Messages, lambda s: s.turn[1].update(data=s.turn[1]["data"][:-4]), "Invalid `data`"),
    (Messages, lambda s: s.turn.pop(0), "cannot be modified"),
    (Messages, lambda s: s.turn.pop(1), "cannot be modified"),
    (Messages, field(system="New."), "bound to a different conversation"),
    (Messages, lambda s: s.messages[0].update(content="Ho"), "bound to a different conversation"),
    (Messages, lambda s: s.results.append({"type": "text", "text": " "}), "non-whitespace"),
    (Messages, lambda s: s.messages[0].update(content=[]), "non-empty content"),
    (Messages, lambda s: s.messages[0].update(role="system"), "messages.0.role"),
    (Messages, lambda s: s.messages.append({"role": "assistant", "content": "{"}), "prefill"),
    (Messages, lambda s: s.body["tools"].append(s.body["tools"][0]), "must be unique"),
    (Messages, lambda s: s.body["tools"][0].update(name="a b"), "tools.0.name"),
    (Messages, field(tool_choice={"type": "tool", "name": "x"}), "'x' not found"),
    (Messages, field(thinking=BUDGET | {"budget_tokens": 5}), "1024"),
    (Messages, field(thinking=BUDGET, tool_choice={"type": "any"}), "forces tool use"),
    (Messages, native(SCHEMA), "must be set to false"),
    (Messages, native(CLOSED | {"properties": {"n": {"minimum": 1}}}), "'minimum'"),
    (Messages, native(CLOSED | {"properties": {"n": {"minItems": 2}}}), "'minItems'"),
    (Messages, takes(input_schema=SCHEMA | {"anyOf": [{}]}), "at the top level"),
    (Messages, takes(strict=True), "must be set to false"),
    (Messages, lambda s: s.results[0].update(is_error=True, content=[{"type": "image"}]), "`text`"),
    (Chat, function(SCHEMA, strict=True), "additionalProperties"),
    (Messages, takes(input_schema={}), "should be 'object'"),
    (Messages, takes(input_schema=with_property({"items": [{}]})), "draft 2020-12"),
    (Messages, takes(input_schema=with_property({}, "$top")), "Property keys"),
    (Messages, lambda s: s.turn[2].update(name="a.b"), "tool_use.name"),
    (Messages, lambda s: s.turn[2].update(caller={"type": "code_execution_1"}), "container_id"),
    (Messages, lambda s: s.messages.append({"role": "assistant", "content": "A "}), "trailing"),
    (Messages, field(tools=[], tool_choice={"type": "auto"}), "while providing tools"),
    (Messages, field(model="claude-haiku-4-5", thinking={"type": "adaptive"}), "not supported"),
    (Messages, field(thinking=BUDGET, max_tokens=1024), "must be greater than"),
    (Messages, field(thinking=BUDGET, temperature=0), "`temperature` may only"),
    (Messages, field(thinking=BUDGET, top_k=5), "`top_k` must be unset"),
    (Messages, field(stop_sequences=["\n"]), "non-whitespace"),
    (Messages, field(system=[TEXT | {"cache_control": HINT}], cache_control=HOUR), "ttl='1h'"),
    (Messages, native(many(17, {"type": ["string", "null"]})), "union types"),
    (Messages, native(many(25, {"type": "string"})), "optional parameters"),
    (Messages, cited_beside_native_output, "Citations cannot"),
    (Chat, function(SCHEMA | {"anyOf": [{}]}), "at the top level"),
    (Chat, function({"type": "object"}), "missing properties"),
    (Chat, function(with_property({"type": "array"})), "missing items"),
    (Chat, field(parallel_tool_calls=False), "only allowed when 'tools'"),
    (Chat, lambda s: s.turn["tool_calls"][0]["function"].update(name="a.b"), "function.name"),
    (Chat, lambda s: s.messages[2].update(content=[{"type": "image_url"}]), "only text"),
    (Chat, at("api.openai.com", field(max_tokens=9)), "max_completion_tokens"),
    (Chat, at("api.mistral.ai", field(seed=1)), "seed: Extra inputs"),
    (Chat, at("api.mistral.ai", lambda s: s.messages.append(s.messages[0])), "after role 'tool'"),
    (Chat, at("api.deepseek.com", field(response_format=JSON_SCHEMA)), "unavailable now"),
    (Chat, at("api.deepseek.com", lambda s: s.turn.pop("reasoning_content")), "passed back"),
    (Chat, at("api.groq.com", field()), "'reasoning_content' is unsupported"),
    (Generate, field(toolConfig=FORCED), "without function_declarations"),
    (Generate, field(tools=MIXED), "include_server_side_tool_invocations"),
    (Generate, on("gemini-2.5", field(tools=MIXED)), "unsupported by the model"),
    (Generate, field(tools=MIXED[:1], toolConfig=FORCED, generationConfig=JSON_OUTPUT), "ANY mode"),
    (Generate, on("gemini-2.5", field(generationConfig=LEVEL)), "Thinking level"),
    (Generate, on("gemini-2.5", media_in_a_result), "Multimodal function responses"),
    (Generate, on("gemma-3", field(systemInstruction={"parts": []})), "Developer instruction"),
    (Generate, lambda s: s.messages.pop(0), "immediately after a user turn"),
    (Generate, declare(name="f", parametersJsonSchema={"anyOf": [SCHEMA]}), "of type OBJECT"),
    (Chat, lambda s: s.body.pop("model"), "'model'"),
    (Chat, lambda s: s.messages.pop(), "did not have response messages: call_000001_3"),
    (Chat, lambda s: s.messages.insert(3, s.messages[0]), "did not have response messages"),
    (Chat, lambda s: s.messages.pop(1), "must be a response to a preceding message"),
    (Chat, lambda s: s.turn["tool_calls"][0].update(id="x" * 41), "over 40"),
    (Chat, lambda s: s.messages[0].update(content=None), "got null"),
    (Chat, lambda s: s.messages[0].update(role="robot"), "role is 'robot'"),
    (Chat, field(tools=[]), "empty array"),
    (Chat, field(tool_choice="auto"), "only allowed when 'tools'"),
    (Chat, field(tools=[{"type": "function", "function": {"name": "a.b"}}]), "function.name"),
    (Chat, field(stream_options={"include_usage": True}), "stream_options"),
    (Chat, strict(SCHEMA), "additionalProperties"),
    (Chat, strict(CLOSED), "Missing ['n']"),
    (Chat, strict({"allOf": []}), "'allOf'"),
    (Chat, strict({}, name="A name"), "json_schema.name"),
    (Generate, field(contents=[]), "contents is not specified"),
    (Generate, field(stream=True), 'Unknown name "stream"'),
    (Generate, field(generationConfig={"toolConfig": {}}), 'Unknown name "toolConfig" at'),
    (Generate, lambda s: s.messages[1].update(role="assistant"), "valid role"),
    (Generate, lambda s: s.messages[0].update(parts=[]), "must not be empty"),
    (Generate, lambda s: s.results.pop(), "number of function response parts"),
    (Generate, lambda s: s.messages.pop(1), "immediately after a function call"),
    (Generate, lambda s: s.turn[1].pop("thoughtSignature"), "missing a thought_signature"),
    (Generate, lambda s: s.turn[1]["functionCall"].update(name="other"), "Corrupted"),
    (Generate, declare(name="1st"), "Invalid function name"),
    (Generate, declare(name="f", parameters=CLOSED), "additionalProperties"),
]


@pytest.mark.parametrize(("service", "spoil", "message"), REFUSED)
def test_it_refuses_in_the_vendors_shape_and_takes_no_step(service, spoil, message):
    spoiled = service()
    spoil(spoiled)
    assert message in spoiled.refusal()


def split_results(s):
    s.messages.append({"role": "user", "content": [s.results.pop()]})


def another_model(s):
    s.body["model"] = "claude-opus-4-6"
    del s.turn[:2]


def with_beta(s):
    s.headers = s.headers | {"anthropic-beta": "new-2026-12-01"}
    s.body["new_field"] = 1


def unsigned_on_an_old_model(s):
    s.path = s.path.replace("gemini-3", "gemini-2.5")
    del s.turn[1]["thoughtSignature"]


def unsigned_in_an_earlier_turn(s):
    s.messages += [{"role": "model", "parts": [{"text": "18."}]}, s.messages[0]]
    del s.turn[1]["thoughtSignature"]


def dropping_stale_thinking(s):
    s.headers = s.headers | {"anthropic-beta": "thinking-binding-controls-2026-08-01"}
    s.body.update(system="New.", thinking=DROP_BLOCK)


REAL = base64.b64encode(bytes(range(90, 186))).decode()
ACCEPTED = [
    *((service, field()) for service in (Messages, Chat, Generate)),
    (Messages, split_results),
    (Messages, another_model),
    (Messages, with_beta),
    (Messages, lambda s: s.turn[0].update(signature=REAL)),
    (Messages, lambda s: s.turn[1].update(data=REAL)),
    (Generate, lambda s: s.turn[1].update(thoughtSignature=REAL)),
    (Messages, dropping_stale_thinking),
    (Messages, field(system="New.", model="claude-opus-4-6")),
    (
        Messages,
        lambda s: s.messages[0].update(content=[TEXT | {"text": "Hi", "cache_control": {}}]),
    ),
    (Messages, native(CLOSED | {"properties": {"minimum": {"type": "integer"}}})),
    (Messages, lambda s: s.turn.insert(2, TEXT | {"text": " "})),
    (Messages, lambda s: s.messages.append({"role": "system", "content": [{"type": "new"}]})),
    (Chat, field(top_k=5)),
    (Chat, function(SCHEMA, description=None)),
    (Chat, at("router.huggingface.co", field(tools=[]))),
    (Chat, at("openrouter.ai", function(SCHEMA, strict=True))),
    (Chat, at("api.mistral.ai", field(tools=[{"function": {"name": "f"}}]))),
    (Generate, field(tools={"function_declarations": [{"name": "f"}]})),
    (Chat, strict(CLOSED | {"required": ["n"]})),
    (Generate, field(generation_config={"max_output_tokens": 5})),
    (Generate, declare(name="f", parametersJsonSchema=CLOSED)),
    (Generate, lambda s: s.turn[1].update(thoughtSignature="skip_thought_signature_validator")),
    (Generate, unsigned_on_an_old_model),
    (Generate, unsigned_in_an_earlier_turn),
]


@pytest.mark.parametrize(("service", "change"), ACCEPTED)
def test_it_takes_what_the_service_takes(service, change):
    changed = service()
    change(changed)
    reply = changed.send()
    assert reply.status_code == 200, reply.text


ASKED = {"role": "user", "content": "Hi"}
SEARCH = {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {}}
FOUND = {"type": "function_call_output", "call_id": "s", "output": "One."}
ADDED = {
    "type": "additional_tools",
    "role": "developer",
    "tools": [{"type": "function", "name": "f"}],
}
LONE = {"type": "reasoning", "id": "r", "summary": []}
PADDED = [{"role": "user", "content": [{"text": "\n"}, {"text": "Hi"}]}]


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/responses", {"model": "m", "input": [ASKED, SEARCH, FOUND]}),
        ("/responses", {"model": "m", "input": [ASKED, ADDED], "tool_choice": "auto"}),
        ("https://api.deepseek.com/responses", {"model": "m", "input": [ASKED, LONE, ASKED]}),
        ("/model/anthropic.claude-opus-4-6/converse", {"messages": PADDED}),
    ],
)
def test_it_takes_what_responses_and_converse_take(url, body):
    reply = post(Simulator("Done."), url, body)
    assert reply.status_code == 200, reply.text


def test_a_lenient_simulator_takes_altered_thinking():
    service = Messages(strict=False)
    service.turn[0]["thinking"] = "Ha."
    assert service.send().status_code == 200


def test_responses_verifies_only_the_ciphertexts_that_it_issued():
    simulator = Simulator(forever(think("Hm.") + say("Yes.")))
    body = {"model": "m", "input": [{"role": "user", "content": "Hi"}]}
    thought, answer = post(simulator, "/v1/responses", body).json()["output"]
    body["input"] += [thought, answer, {"role": "user", "content": "Sure?"}]
    thought["id"] = "rs_other"
    assert "could not be verified" in post(simulator, "/v1/responses", body).text
    thought["encrypted_content"] = "gAAAAA" + REAL
    assert post(simulator, "/v1/responses", body).status_code == 200


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("service", [Messages, Chat, Generate])
@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff",
        b"[]",
        b'{"model": "m", "max_tokens": 1, "messages": [5], "contents": [5]}',
        b'{"model": "m", "max_tokens": 1, "messages": [], "contents": []}',
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_a_malformed_body_is_a_400(service, content, strict):
    with httpx.Client(transport=Simulator(strict=strict), headers=service.headers) as client:
        reply = client.post(f"http://127.0.0.1{service.path}", content=content)
    assert reply.status_code == 400
    assert service.shape.items() <= reply.json()["error"].items()


def test_an_unknown_path_is_a_404():
    assert post(Simulator(), "/v1/moderations", {}).status_code == 404


@both_modes
async def test_a_layer_that_drops_thinking_fails_its_test(streamed):
    async def slim(request, call_next):
        messages = [
            m.replace(content=m.tool_calls) if m.role == "assistant" else m
            for m in request.messages
        ]
        return await call_next(request.replace(messages=messages))

    simulator = Simulator(think("Hm.") + call("weather", city="Oslo"), "Done.")
    layers = default_layers().add(ToolLoop([weather])).add(slim)
    with pytest.raises(InvalidRequestError, match="cannot be modified") as raised:
        await ask(client_for(Anthropic, simulator, layers), streamed)
    assert raised.value.status == 400
