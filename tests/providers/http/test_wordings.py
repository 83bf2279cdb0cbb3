"""Errors as services word them. Each must mean the same behind every codec."""

import pytest

import stackllm as s
from stackllm.providers import Failure
from tests.providers import wires as w

RETRIED, ELSEWHERE, FINAL = (True, True), (False, True), (False, False)

# (status, message) or (status, message, code)
WORDINGS = {
    (s.ContextOverflowError, FINAL): [
        (400, "Input is too long for requested model."),
        (413, "Prompt is too long"),
        (500, "input (700 tokens) is too large to process. increase the physical batch size"),
        (413, "Request exceeds the maximum size", "request_too_large"),
        (400, "Your input exceeds the context window of this model."),
        (400, "Input tokens exceed the configured limit of 272000 tokens."),
        (400, "Invalid request: Your request exceeded model token limit: 262144"),
        (400, "The input (9000 tokens) is longer than the model's context length (8192 tokens)."),
        (
            400,
            "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
        ),
        (400, "The number of tokens to keep from the prompt is greater than the context length"),
        (400, "prompt token count of 93000 exceeds the limit of 64000"),
        (400, "invalid params, context window exceeds limit"),
        (400, "Prompt exceeds max length", "1261"),
        (400, "Range of input length should be [1, 129024]"),
        (400, "too many tokens: total number of tokens in the prompt cannot exceed 4081"),
        (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4097."),
        (500, "prompt too long; exceeded max context length by 12 tokens"),
        (500, "Context size has been exceeded."),
        (400, "The total length of all messages is too long."),
        (400, "max_tokens must be at least 1, got -186."),
        (400, "You passed 9000 input tokens. However, the model's context length is only 8192"),
        (400, "Input length (9000 tokens) exceeds the maximum allowed length (8192 tokens)."),
        (400, "Input Tokens Exceeded: Number of input tokens exceeds maximum length."),
        (400, "Malformed input request: #/prompt: expected maxLength: 42000, actual: 50000"),
        (400, "Invalid 'messages[1].content': string too long.", "string_above_max_length"),
        (400, "Cannot truncate prompt with n_keep (13575) >= n_ctx (4096)"),
        (400, "litellm.ContextWindowExceededError: no model is large enough"),
    ],
    (s.RateLimitError, ELSEWHERE): [
        (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 30601"),
        (413, "Request too large for model `m` on tokens per minute (TPM)", "rate_limit_exceeded"),
        (429, "Rate limit exceeded: free-models-per-day"),
        (429, "Too many tokens per day, please wait before trying again."),
        (429, "Tokens per day limit exceeded - too many tokens processed.", "token_quota_exceeded"),
        (429, "The usage limit has been reached", "usage_limit_reached"),
        (429, "You are using a Trial key, which is limited to 1000 API calls / month."),
        (429, "Your account reached organization TPD rate limit"),
        (429, "Quota exceeded for metric: generate_content_free_tier_requests, limit: 0"),
    ],
    (s.InvalidRequestError, ELSEWHERE): [
        (500, "Jinja Exception: System message must be at the beginning."),
        (500, "tools param requires --jinja flag"),
    ],
    (s.RateLimitError, RETRIED): [
        (429, "Allocated quota exceeded, please increase your quota limit.", "insufficient_quota"),
        (429, "You exceeded your current quota, please check your plan and billing details."),
        (400, "Too many requests, please wait before trying again.", "ThrottlingException"),
        (429, "Too many tokens, please wait before trying again."),
        (429, "Tokens per minute limit exceeded - too many tokens processed."),
        (429, "Rate limit reached on requests per day (RPD). Please try again in 8.64s."),
        (429, "This request would exceed your rate limit. Reduce the prompt length or try later."),
    ],
    (s.BillingError, FINAL): [
        (429, "You exceeded your current quota.", "insufficient_quota"),
        (429, "Your account is in arrears, please recharge and try again", "1113"),
        (400, "Access denied, please make sure your account is in good standing.", "Arrearage"),
        (403, "Key limit exceeded. Manage it in your settings."),
        (429, "You exceeded your current quota. Read the docs: https://platform.openai.com/docs"),
        (429, "Extra usage is required for long context requests."),
        (429, "User is over budget.", "budget_exceeded"),
        (403, "Sorry, your account balance is insufficient"),
        (403, "This API method requires billing to be enabled."),
    ],
    (s.InvalidRequestError, FINAL): [
        (400, "The response was filtered by the content management policy.", "content_filter"),
        (403, 'm requires moderation on OpenAI. Your input was flagged for "violence".'),
        (403, "Content violates usage guidelines."),
        (500, "Output blocked by content filtering policy"),
        (400, "max_tokens exceeds the limit of 8192"),
        (400, "Invalid 'messages[1].tool_calls[0].id': string too long."),
        (400, "Invalid schema for response_format 'Document': 'uniqueItems' is not supported"),
        (400, "Unsupported parameter: 'seed' is not supported with gpt-4-vision-preview"),
        (500, "The input may contain sensitive information.", "SensitiveContentDetected"),
    ],
    (s.MalformedToolCallError, FINAL): [
        (400, "Failed to call a function. Please adjust your prompt.", "tool_use_failed"),
        (400, "Failed to validate JSON.", "json_validate_failed"),
        (424, "Model produced invalid sequence as part of ToolUse."),
    ],
    (s.MalformedToolCallError, RETRIED): [
        (500, "Failed to parse input at pos 120: <tool_call>"),
        (500, "XML syntax error on line 3: element <function> closed by </parameter>"),
        (500, "unexpected tokens remaining in message header"),
        (502, "Upstream error from Groq: Failed to call a function. Please adjust your prompt."),
        (500, """error parsing tool call: raw='{"note": "prompt is too long"]'"""),
        (500, "Failed to parse tool call arguments as JSON: parse error at line 1"),
    ],
    (s.InvalidModelError, FINAL): [
        (400, "The provided model identifier is invalid."),
        (400, "Invalid model: mistral-huge", "invalid_model"),
        (400, "a/b is not a valid model ID"),
        (400, "Model Not Exist"),
        (400, "Model not found: grok-9"),
        (400, "Invalid model name passed in model=gpt-9"),
        (404, "No endpoints found for anthropic/claude-2."),
        (404, "The API deployment for this resource does not exist.", "DeploymentNotFound"),
    ],
    (s.UnsupportedContentBlockError, FINAL): [
        (400, "This model doesn't support documents."),
        (400, "Cannot fetch content from the provided URL."),
        (500, "this model is missing data required for image input"),
        (400, "image exceeds 5 MB maximum: 6000000 bytes > 5242880 bytes"),
        (400, "This model doesn't support the video content block that you provided."),
    ],
    (s.UnavailableError, RETRIED): [
        (498, "Flex tier is full.", "capacity_exceeded"),
        (500, "The contents are not filtered", "content_filter_error"),
        (503, "upstream billing service timeout"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "handling", "row"), [(*key, row) for key in WORDINGS for row in WORDINGS[key]]
)
async def test_a_wording_means_the_same_behind_every_codec(kind, handling, row):
    status, message, *code = row
    body = {"error": {"message": message, "code": code[0] if code else None}}
    for vendor in (s.Anthropic, s.OpenAI, s.Gemini):
        error = await w.failure(vendor, w.status(status, body))
        assert (type(error), (error.retryable, error.transient)) == (kind, handling)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"error": {"message": "No.", "code": "content_filter"}}, s.InvalidRequestError),
        ({"error": {"message": "No.", "code": "invalid_prompt"}}, s.InvalidRequestError),
        ({"error": {"message": "No.", "code": "insufficient_quota"}}, s.BillingError),
        ({"error": {"message": "No.", "type": "overloaded_error"}}, s.UnavailableError),
        ({"error": {"message": "The model crashed."}}, s.UnavailableError),
        (
            {"base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}},
            s.BillingError,
        ),
        ({"base_resp": {"status_code": 1002, "status_msg": "rate limit"}}, s.RateLimitError),
        (
            {"base_resp": {"status_code": 2013, "status_msg": "invalid params"}},
            s.InvalidRequestError,
        ),
    ],
)
async def test_an_error_under_200_is_classed_by_its_words(body, kind):
    assert type(await w.failure(s.OpenAI, w.status(200, body))) is kind
    assert type(await w.failure(s.OpenAI, w.sse(body), stream=True)) is kind


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (200, "throttlingException", s.RateLimitError),
        (200, "validationException", s.InvalidRequestError),
        (200, "modelStreamErrorException", s.UnavailableError),
        (424, "ModelErrorException", s.UnavailableError),
        (429, "ModelNotReadyException", s.ModelNotLoadedError),
        (400, "ServiceQuotaExceededException", s.RateLimitError),
    ],
)
def test_a_host_can_name_the_error_and_the_request(status, code, kind):
    error = Failure("cloud", status, {}, {"Message": "No."}, code=code, request_id="r1").error()
    assert (type(error), error.request_id) == (kind, "r1")
    assert str(error).endswith(f"({code}): No.")


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        ("Please try again in 9m38.5s. Need more?", 578.5),
        ("Please try again in 20ms.", 0.02),
        ("Please retry after 45 seconds.", 45),
        ("Try again in 2 minutes", 120),
        ("Your quota will reset after 2h3m1s.", 7381),
        ("Try again in 3 months", None),
        ("Request too large on tokens per min. Try again in 5s.", None),
    ],
)
def test_a_rate_limits_wait_is_read_from_its_message(message, seconds):
    assert Failure("x", 429, {}, {"message": message}).error().retry_after == seconds


async def test_a_botched_call_comes_with_what_the_model_wrote_and_why_it_was_refused():
    body = {"error": {"message": "No such tool.", "failed_generation": "<function=nope>"}}
    refused = (await w.failure(s.OpenAI, w.status(400, body))).response
    assert (refused.text, refused.problem) == ("<function=nope>", "No such tool.")
    assert (refused.finish_reason, refused.tool_calls) == ("error", ())
