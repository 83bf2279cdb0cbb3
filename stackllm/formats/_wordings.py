"""What services' errors mean, by their codes and wordings.

One table serves every codec and host, since routers, proxies and clouds pass on each other's
errors under their own statuses. Patterns are in lower case, and are searched for in an error's
codes and message together.
"""

from collections.abc import Container
from typing import NamedTuple

from .._records.errors import (
    AuthenticationError,
    BillingError,
    ContextOverflowError,
    InvalidModelError,
    InvalidRequestError,
    MalformedToolCallError,
    ModelNotLoadedError,
    ProviderError,
    RateLimitError,
    UnavailableError,
    UnsupportedContentBlockError,
)

Kind = type[ProviderError]

NO_STATUS = 200
"""Stands for an error inside a successful reply that names no status of its own."""


class Rule(NamedTuple):
    kind: Kind
    statuses: Container[int]
    patterns: tuple[str, ...] = ()
    """All of them must be found."""
    retryable: bool | None = None
    """Overrides the class's default."""
    transient: bool = False
    """Another provider may take the request, though the class is a final one."""


def _any(*patterns: str) -> str:
    return "|".join(patterns)


_BOTCHED_CALL = _any(
    r"tool_use_failed|json_validate_failed|output_parse_failed|failed_generation",  # Groq, Cerebras
    r"tool call validation failed|tool choice is (none|required), but model",  # Groq
    r"model produced invalid sequence as part of tooluse",  # Bedrock
    r"failed to call a function",  # Groq, through a router that drops its code
    r"error parsing tool call|xml syntax error on line",  # Ollama
    r"failed to parse (tool call|input at pos)",  # llama.cpp
    r"unexpected tokens remaining in message header",  # vLLM, for gpt-oss
    r"the model produced invalid content",  # OpenAI
    r"invalid_tool_generation",  # Cohere
)
_OVERFLOW = _any(
    r"(prompt|input|messages)( tokens)?[ _](is |was )?too[ _]long",  # Anthropic, Bedrock, Ollama
    r"context[ _]?(length|size|window|limit)[ _]?(has been |is |was )?exceed",  # OpenAI, MiniMax
    r"exceed(s|ed)?[ _](the |this )?(model'?s? )?(available |max(imum)? )?context",  # llama.cpp
    r"max(imum)? (context|prompt|model|sequence) (length|size)",  # vLLM, Mistral, xAI, OpenRouter
    r"context length is only|max_tokens must be at least 1, got -",  # vLLM, when no room is left
    r"n_keep.{0,20}>= n_ctx",  # LM Studio
    r"maximum input length|\.(content|text|output)': string too long",  # OpenAI
    r"(longer|greater|larger) than the (model'?s )?context",  # Together, SGLang, LM Studio
    r"context (the )?overflows|context_overflow",  # LM Studio
    r"reduce the length of the messages",  # Groq, Cerebras
    r"(input|prompt) token count.{0,80}(exceeds|but model only supports)",  # Gemini, Copilot
    r"input (tokens )?exceeds? the (maximum number of tokens|configured limit)",  # Vertex, OpenAI
    r"number of input tokens.{0,30}exceed|#/prompt: expected maxlength",  # Bedrock, watsonx
    r"messages have \d+ tokens, which exceeds",  # Perplexity
    r"too many (total text bytes|input tokens)|too many tokens: ",  # Bedrock, Cohere
    r"total (number of )?tokens.{0,60}exceed",  # Cohere
    r"exceeded model token limit|total message size \d+ exceeds",  # Moonshot
    r"prompt exceeds max|in request more than max tokens|prompt ?超长",  # Z.ai
    r"range of input length should be|maximum allowed input length",  # Alibaba, OpenRouter
    r"`inputs`.{0,40}must (be <=|have less than)",  # Text Generation Inference, Together
    r"tokens_limit_reached|max_prompt_tokens_exceeded",  # GitHub Models, Copilot
    r"input length \S+ (tokens\)? )?exceeds|but the configured context size is",  # NIM, SGLang
)
_FILTERED = _any(
    r"content[_-]?(filter(ed)?|policy_violation)\b|responsibleaipolicyviolation",  # OpenAI, Azure
    r"\b(invalid_prompt|moderation_blocked|cyber_policy|bio_policy)\b",  # OpenAI
    r"\b(misalignment_policy_violation|data_residency_mismatch)\b",  # OpenAI
    r"(blocked|filtered|rejected|flagged).{0,60}(content|usage)( \w+)? polic",  # Anthropic, Azure
    r"rejected as a result of our safety system|content was flagged",  # OpenAI
    r"requires moderation|input was flagged",  # OpenRouter
    r"content violates usage guidelines",  # xAI
    r"content exists risk",  # DeepSeek
    r"data_?inspection_?failed|may contain inappropriate content",  # Alibaba
    r"considered high risk",  # Moonshot
    r"unsafe or sensitive content|new_sensitive",  # Z.ai, MiniMax
    r"sensitivecontentdetected|sensitive_words_detected",  # Volcengine, New API
    r"prohibited_content",  # Gemini
)
_NO_CREDIT = _any(
    r"insufficient[ _](account |user_)?(balance|credits?|funds|quota)",  # OpenAI, DeepSeek, MiniMax
    r"balance is insufficient|not.enough.balance|out of credits",  # SiliconFlow, Novita
    r"credit balance is too low|reached your (specified.{0,40}|api )usage limits",  # Anthropic
    r"out of extra usage|(extra usage is|credits are) required for long context",  # Anthropic
    r"\bbilling_(error|not_active|disabled|hard_limit_reached)|_spend_limit_(reached|exceeded)",
    r"credit_balance_exhausted|exceeded_current_quota_error",  # OpenAI, Moonshot
    r"credits are depleted|exceeded its (monthly )?spending cap",  # Gemini
    r"requires billing to be enabled|please enable billing",  # Vertex, Gemini
    # OpenAI, through a router that drops its code. Gemini's rate limits begin with the same words.
    r"exceeded your current quota.*platform\.openai\.com|account is not active",
    r"used all available credits|monthly spending limit|doesn't have any credits",  # xAI
    r"requires more credits|key limit exceeded",  # OpenRouter
    r"credit limit exceeded|(exceeded|depleted) your monthly included credits",  # Together, HF
    r"spend_limit_reached|blocked_api_access",  # Groq
    r"arrearage|in arrears|overdue balance|余额不足|额度不足",  # Alibaba, Volcengine, Z.ai
    r"allocationquota\.freetieronly|free allocated quota exceeded",  # Alibaba
    r"invalid_payment_instrument",  # Bedrock
    r"budget has been exceeded|budget_exceeded",  # LiteLLM's proxy
)
# Alibaba gives its limit on tokens per minute the code of OpenAI's billing error.
_NOT_BILLING = r"error-code#token-limit|allocated quota exceeded, please increase"
OVER_WHOLE_LIMIT = r"request too large"
"""OpenAI and Groq: one request is larger than a whole minute's allowance, so no wait helps."""
_LONG_QUOTA = _any(
    r"per[ _-]?(day|week|month)|\b(tpd|rpd)\b|per 86400s",  # Groq, OpenRouter, Bedrock, Gemini
    r"calls / month",  # Cohere
    r"(daily|weekly|monthly)[ \w/]{0,30}(limit|quota|allocation)",  # Z.ai, Cloudflare
    r"usage[ _]limit[ _](has been )?(reached|exceeded)|reached your \w+ usage limit",  # plans
)
_ROLLING = r"try again in \d"  # OpenAI's and Groq's daily limits refill all the time
_ZERO_QUOTA = r"limit: 0\b"  # Gemini, for a model that the tier doesn't include
_WRONG_KEY = _any(
    r"api key (not valid|expired)|(incorrect|invalid)[ _]api[ _]key",
    r"\bapi_key_(invalid|expired|\w+_blocked)",  # Gemini
    r"organization has been disabled|expiredtokenexception",  # Anthropic, Bedrock
)
_NO_MODEL = _any(
    r"model[ _]not[ _]found|model_(decommissioned|not_available|not_supported)",  # OpenAI, Groq
    r"model identifier is invalid|on-demand throughput isn.t supported",  # Bedrock
    r"deploymentnotfound|unknown[ _]model\b|modeldeprecated",  # Azure, Z.ai
    r"invalid model name|no endpoints found for [\w.-]+/",  # LiteLLM's proxy, OpenRouter
    r"invalid[ _]model\b(?! [a-z])|is not a valid model id",  # Mistral, OpenRouter
    r"model (\S+ )?(does )?not exist|supported api model names are",  # DeepSeek, Z.ai, vLLM
)
_BAD_MEDIA = _any(
    r"media_(download|processing)_failed|image_dimensions_too_large",  # Anthropic
    r"invalid_image|image_parse_error|image_(file_)?too_(large|small)|unsupported_file",  # OpenAI
    r"invalid_base64_image|unsupported_image_media|empty_image_file|image_file_not_found",  # OpenAI
    r"failed_to_download_image",  # OpenAI
    r"image (dimensions? )?exceeds?|maximum of \d+ pdf pages",  # Anthropic, Bedrock
    r"doesn't support (the \w+ content block|images|documents)",  # Bedrock
    r"(image|pdf specified) (is|was) not valid|the image appears to be",  # Anthropic, Gemini
    r"unable to download the file|cannot fetch content from",  # Anthropic, Gemini
    r"the document has no pages|image input.{0,12}is not enabled",  # Gemini
    r"is not a multimodal model|at most \d+ image|data required for image input",  # vLLM, Ollama
)
# These name a model or a schema, whose name may hold one of the words for media.
_BAD_SETTING = r"unsupported.parameter|invalid schema for"
_MEDIA = (
    r"\b(images?|image_url|media[ _]?type|mime[ _]?type|documents?|pdf|vision|audio|video)(\b|_)"
)
_REJECTED = _any(
    r"not[ _]support|unsupported|only supported|(not|unable to) process|does not match",
    r"media_type: input should be|unknown variant",
)
_TOO_MANY_BYTES = _any(
    r"request_too_large|(entity|payload|body) too large|payload size exceeds",
    r"input.{0,30}is too large to process",  # llama.cpp
    r"message larger than max",  # gRPC, behind a gateway
)
_NO_CAPACITY = _any(
    r"no capacity|capacity_exceeded|overloaded_error",
    r"modelerrorexception|modelstreamerrorexception",  # Bedrock
    r"degraded function cannot be invoked",  # NVIDIA NIM
)
_BEYOND_THE_SERVER = _any(  # llama.cpp, for a request that its template or its flags rule out
    r"jinja exception|raise_exception\(|requires --jinja|json schema conversion failed",
    r"assistant messages at the end of the list|prefill is incompatible",
)

_ANY = range(600)
_CLIENT = range(500)  # NO_STATUS included
_REFUSAL = (NO_STATUS, 400, 413, 422, 424, 500)
_LIMITED = (NO_STATUS, 413, 429)

RULES = (
    # First, since these errors quote the model's output, which may hold any words.
    Rule(MalformedToolCallError, (500, 502), (_BOTCHED_CALL,), retryable=True),
    Rule(MalformedToolCallError, _CLIENT, (_BOTCHED_CALL,)),
    Rule(RateLimitError, (NO_STATUS, 429), (_NOT_BILLING,)),
    Rule(BillingError, (*_CLIENT, 500), (_NO_CREDIT,)),
    Rule(RateLimitError, _LIMITED, (OVER_WHOLE_LIMIT, r"tokens per|rate_limit"), retryable=False),
    Rule(ContextOverflowError, (*_REFUSAL, 403, 502), (_OVERFLOW,)),
    Rule(InvalidRequestError, (*_REFUSAL, 403, 451, 502), (_FILTERED,)),
    Rule(RateLimitError, (NO_STATUS, 429), (_LONG_QUOTA, _ROLLING)),
    Rule(RateLimitError, (NO_STATUS, 429), (_any(_LONG_QUOTA, _ZERO_QUOTA),), retryable=False),
    Rule(RateLimitError, (400,), (r"servicequotaexceededexception",), retryable=False),
    Rule(RateLimitError, (400,), (r"throttlingexception",)),
    Rule(AuthenticationError, (NO_STATUS, 400), (_WRONG_KEY,)),
    Rule(InvalidModelError, _CLIENT, (_NO_MODEL,)),
    Rule(InvalidModelError, _ANY, (r"\bmodel_not_found\b",)),
    Rule(ModelNotLoadedError, _ANY, (r"model_not_loaded|modelnotreadyexception",)),
    Rule(ModelNotLoadedError, (503,), (r"not[ _]loaded|(?<![a-z])loading",)),
    Rule(ModelNotLoadedError, (NO_STATUS, 400), (r"model (is )?unloaded",)),  # LM Studio
    Rule(UnsupportedContentBlockError, (*_CLIENT, 500), (_BAD_MEDIA,)),
    Rule(InvalidRequestError, (400,), (_BAD_SETTING,)),
    Rule(InvalidRequestError, (NO_STATUS, 500), (_BEYOND_THE_SERVER,), transient=True),
    Rule(UnsupportedContentBlockError, (*_REFUSAL, 415), (_MEDIA, _REJECTED)),
    Rule(UnsupportedContentBlockError, (404,), (_MEDIA, r"no endpoints found")),
    Rule(InvalidModelError, (404,), (r"model",)),
    Rule(ContextOverflowError, (NO_STATUS, 400, 500), (_TOO_MANY_BYTES,)),
    Rule(UnavailableError, (400, 424), (_NO_CAPACITY,)),
    # MiniMax sends every error under 200, with codes that mean other things elsewhere.
    Rule(RateLimitError, (NO_STATUS,), (r"rate[ _]limit|too many requests",)),
    Rule(AuthenticationError, (NO_STATUS,), (r"not authorized|login fail",)),
    Rule(InvalidRequestError, (NO_STATUS,), (r"invalid params",)),
    # Where the words say nothing more, the status decides.
    Rule(AuthenticationError, (401, 403, 407)),
    Rule(BillingError, (402,)),
    Rule(ContextOverflowError, (413,)),
    Rule(RateLimitError, (429,)),
    Rule(UnavailableError, (NO_STATUS, 408, 409, 498, *range(500, 1000))),  # 498: Groq is full
    Rule(InvalidRequestError, range(400, 500)),
)
"""The first rule that matches decides."""

_CODES = {
    400: "invalid_request_error invalid_argument failed_precondition validationexception "
    "badrequesterror servicequotaexceededexception",
    401: "authentication_error invalid_api_key unauthenticated",
    403: "permission_error permission_denied accessdeniedexception",
    404: "not_found_error not_found resourcenotfoundexception",
    413: "request_too_large",
    429: "rate_limit_error rate_limit_exceeded resource_exhausted throttlingexception "
    "too_many_requests",
    500: "api_error server_error",
    504: "timeout_error",
    529: "overloaded_error",
}
STATUSES = {code: status for status, codes in _CODES.items() for code in codes.split()}
"""The HTTP status that a code stands for, for errors that arrive under 200."""
