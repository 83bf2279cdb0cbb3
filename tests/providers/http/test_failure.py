import time
from email.utils import formatdate

import httpx
import pytest

import stackllm as s
from stackllm import Anthropic, Gemini, OpenAI
from tests.providers import wires as w


def anthropic(words, code=None, kind="invalid_request_error"):
    return w.anthropic_error(kind, words, details={"error_code": code})


def openai(words, code=None, kind="invalid_request_error"):
    return {"error": {"message": words, "type": kind, "code": code}}


def google(words, *details):
    return w.google_error(400, "INVALID_ARGUMENT", words, *details)


def exhausted(words, *details):
    return w.google_error(429, "RESOURCE_EXHAUSTED", words, *details)


KINDS = {
    s.BillingError: [
        (Anthropic, 429, anthropic("Cap.", "enforced_spend_limit_reached", "rate_limit_error")),
        (Anthropic, 429, anthropic("Cap.", "contract_spend_limit_reached", "rate_limit_error")),
        (Anthropic, 400, anthropic("Your credit balance is too low to access the API.")),
        (Anthropic, 400, anthropic("You have reached your specified API usage limits.")),
        (OpenAI, 429, openai("No quota.", kind="insufficient_quota")),
        (OpenAI, 429, openai("No.", "credit_balance_exhausted")),
        (OpenAI, 429, openai("No.", "billing_not_active")),
        (OpenAI, 429, openai("No.", "project_spend_limit_exceeded")),
        (OpenAI, 429, openai("Suspended.", kind="exceeded_current_quota_error")),
        (OpenAI, 429, openai("Insufficient balance or no resource package.", "1113")),
        (OpenAI, 429, {"code": "Exhausted", "error": "Your team has used all available credits."}),
        (OpenAI, 402, openai("Pay up.")),
        (Gemini, 402, exhausted("No.")),
        (Gemini, 429, exhausted("Your prepayment credits are depleted.")),
    ],
    s.RateLimitError: [
        (OpenAI, 429, openai("Rate limit reached. Add a card at /billing.", "rate_limit_exceeded")),
        (Gemini, 429, exhausted("You exceeded your current quota, check your billing details.")),
    ],
    s.ContextOverflowError: [
        (Anthropic, 413, "<html>413 Request Entity Too Large</html>"),
        (Anthropic, 400, anthropic("prompt is too long: 210000 tokens > 200000 maximum")),
        (Anthropic, 400, anthropic("input length and `max_tokens` exceed context limit")),
        (Anthropic, 400, {"error": {"code": 400, "type": "exceed_context_size_error"}}),
        (OpenAI, 400, openai("Too much.", "context_length_exceeded")),
        (OpenAI, 400, {"object": "error", "message": "The maximum context length is 4096."}),
        (OpenAI, 400, {"error": "This model's maximum prompt length is 131072."}),
        (OpenAI, 400, openai("Please reduce the length of the messages or completion.")),
        (Gemini, 400, google("The input token count (9) exceeds the maximum allowed (8).")),
    ],
    s.UnsupportedContentBlockError: [
        (Anthropic, 400, anthropic("No.", "media_download_failed")),
        (Anthropic, 400, anthropic("No.", "media_processing_failed")),
        (Anthropic, 400, anthropic("No.", "image_dimensions_too_large")),
        (Anthropic, 400, anthropic("image.source.base64.media_type: Input should be 'image/png'")),
        (OpenAI, 400, openai("image_url is only supported by certain models.")),
        (OpenAI, 400, openai("unknown variant `image_url`, expected `text`")),
        (OpenAI, 404, openai("No endpoints found that support image input", 404)),
        (Gemini, 400, google("Unsupported MIME type: image/tiff")),
    ],
    s.AuthenticationError: [
        (Gemini, 400, google("No.", {"reason": "API_KEY_INVALID"})),
        (OpenAI, 400, [google("API key not valid. Please pass a valid API key.")]),
        (OpenAI, 401, {"message": "Unauthorized"}),
    ],
    s.InvalidModelError: [
        (OpenAI, 404, {"error": "model 'x' not found"}),
        (OpenAI, 404, openai("No.", "model_not_found")),
        (Gemini, 404, w.google_error(404, "NOT_FOUND", "models/x is not found")),
    ],
    s.ModelNotLoadedError: [(OpenAI, 503, openai("Loading model", 503, "unavailable_error"))],
    s.UnavailableError: [
        (OpenAI, 503, openai("You are overloading us.")),
        (OpenAI, 503, "<html>Loading...</html>"),
        (Gemini, 503, w.google_error(503, "UNAVAILABLE", "The model is overloaded.")),
    ],
    s.InvalidRequestError: [
        (Anthropic, 404, anthropic("File not found.", kind="not_found_error")),
        (Anthropic, 400, anthropic("The thinking block is bound to a different conversation.")),
        (Anthropic, 400, anthropic("`temperature` is not supported; see the documentation.")),
        (OpenAI, 400, openai("Function tools with reasoning_effort are not supported.")),
        (OpenAI, 404, "<html>Our model railway shop has moved.</html>"),
        (OpenAI, 422, {"detail": [{"loc": ["body"], "msg": "Field required"}]}),
    ],
}


@pytest.mark.parametrize(
    ("kind", "vendor", "code", "body"), [(kind, *row) for kind in KINDS for row in KINDS[kind]]
)
async def test_an_error_has_its_class_and_is_tried_as_often_as_it_deserves(
    kind, vendor, code, body
):
    server = w.Server(w.status(code, body, {"retry-after-ms": "0"}))
    with pytest.raises(s.ProviderError) as caught:
        await w.client_for(vendor, server, attempts=2).complete("Hi")
    assert (type(caught.value), caught.value.raw) == (kind, body)
    assert len(server.requests) == (2 if kind.retryable else 1)


@w.each_vendor
@pytest.mark.parametrize(
    ("code", "advice", "retryable"),
    [
        *[(code, "", True) for code in (408, 409, 429, 500, 529)],
        *[(code, "", False) for code in (400, 401, 422, 499)],
        (400, "true", True),
        (500, "false", False),
        (402, "true", False),
    ],
)
async def test_what_is_retryable(vendor, code, advice, retryable):
    error = await w.failure(vendor, w.status(code, {}, {"x-should-retry": advice}))
    assert error.retryable is retryable


@w.each_vendor
@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "retry-after": "9"}, 1.5),
        ({"retry-after-ms": "soon", "retry-after": "2.5"}, 2.5),
        ({"x-amz-retry-after": "2500"}, 2.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, None),
        ({"retry-after": "0"}, None),
        *[({"retry-after": junk}, None) for junk in ("", "soon", "-1", "nan", "inf")],
    ],
)
async def test_the_servers_wait(vendor, headers, seconds):
    assert (await w.failure(vendor, w.status(429, {}, headers))).retry_after == seconds


@w.each_vendor
async def test_a_wait_past_the_cap_raises_at_once_and_says_how_long(vendor):
    tomorrow = formatdate(time.time() + 86400, usegmt=True)
    server = w.Server(w.status(429, {}, {"retry-after": tomorrow}))
    with pytest.raises(s.RateLimitError) as caught:
        await w.client_for(vendor, server, attempts=3).complete("Hi")
    assert caught.value.retry_after == pytest.approx(86400, abs=60)
    assert len(server.requests) == 1


async def test_retry_after_on_a_200_is_no_wait():
    reply = w.status(200, w.anthropic_error("overloaded_error"), {"retry-after": "30"})
    assert (await w.failure(Anthropic, reply)).retry_after is None


@pytest.mark.parametrize(("quota", "retryable"), [("PerMinute", True), ("PerDay", False)])
async def test_geminis_wait_is_in_the_body_and_a_daily_quota_is_not_retried(quota, retryable):
    body = exhausted(
        "No.", {"violations": [{"quotaId": f"Requests{quota}"}]}, {"retryDelay": "37s"}
    )
    error = await w.failure(Gemini, w.status(429, body))
    assert (error.retry_after, error.retryable, error.transient) == (37, retryable, True)


@pytest.mark.parametrize(
    ("vendor", "opening", "event"),
    [
        (Anthropic, w.begin(), w.anthropic_error("overloaded_error")),
        (OpenAI, w.chunk(role="assistant", content=""), openai("Busy.", kind="server_error")),
        (Gemini, w.generated(finish=None), w.google_error(503, "UNAVAILABLE")),
    ],
)
async def test_an_overload_under_200_is_retried_while_nothing_was_emitted(vendor, opening, event):
    assert type(await w.failure(vendor, w.sse(opening, event), stream=True)) is s.UnavailableError
    server = w.Server(w.sse(opening, event), w.says(vendor, "ok"))
    response = await w.client_for(vendor, server, attempts=2).complete("Hi", on_event=[].append)
    assert (response.text, len(server.requests)) == ("ok", 2)


@pytest.mark.parametrize(
    ("label", "kind"),
    [
        ("rate_limit_error", s.RateLimitError),
        ("invalid_request_error", s.InvalidRequestError),
        ("permission_error", s.AuthenticationError),
        ("billing_error", s.BillingError),
        ("kind_to_come", s.UnavailableError),
    ],
)
async def test_an_error_event_is_classed_by_its_type(label, kind):
    reply = w.sse(w.begin(), w.anthropic_error(label))
    assert type(await w.failure(Anthropic, reply, stream=True)) is kind


@w.each_vendor
@pytest.mark.parametrize("fault", [httpx.ConnectError, httpx.ReadTimeout])
async def test_a_network_fault_is_unavailable_with_its_cause(vendor, fault):
    def fail():
        raise fault("No.")

    error = await w.failure(vendor, fail)
    assert (type(error), type(error.__cause__)) == (s.UnavailableError, fault)


@pytest.mark.parametrize(
    "body",
    [
        {"error": "Bad Request", "message": "The real cause"},
        {"error": {"message": "Provider returned error", "metadata": {"raw": "The real cause"}}},
        {"error": {"message": "The real\r\n\x1bcause"}},
    ],
)
async def test_the_message_gives_the_real_cause_on_one_printable_line(body):
    assert "The real cause" in str(await w.failure(OpenAI, w.status(400, body)))
