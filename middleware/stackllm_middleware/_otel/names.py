"""Every name that we give OpenTelemetry. The `gen_ai` ones are those of the conventions' v1.41.1.

They are spelled out here because the conventions' own package marks them all as moved.
"""

SCOPE = "stackllm"
SCHEMA_URL = "https://opentelemetry.io/schemas/1.41.1"
CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

CALL_SPAN = "stackllm.call"
EXECUTE_TOOL = "execute_tool"
EMBEDDINGS = "embeddings"
PREFIX = "stackllm."

OPERATION = "gen_ai.operation.name"
VENDOR = "gen_ai.provider.name"
SERVER_ADDRESS = "server.address"
SERVER_PORT = "server.port"
CONVERSATION = "gen_ai.conversation.id"
OUTPUT_TYPE = "gen_ai.output.type"

REQUEST_MODEL = "gen_ai.request.model"
STREAM = "gen_ai.request.stream"
CHOICE_COUNT = "gen_ai.request.choice.count"
TOP_K = "gen_ai.request.top_k"
ENCODING_FORMATS = "gen_ai.request.encoding_formats"
DIMENSION_COUNT = "gen_ai.embeddings.dimension.count"
SETTINGS = {
    "max_tokens": "gen_ai.request.max_tokens",
    "temperature": "gen_ai.request.temperature",
    "top_p": "gen_ai.request.top_p",
    "seed": "gen_ai.request.seed",
    "stop_sequences": "gen_ai.request.stop_sequences",
    "frequency_penalty": "gen_ai.request.frequency_penalty",
    "presence_penalty": "gen_ai.request.presence_penalty",
}

RESPONSE_ID = "gen_ai.response.id"
RESPONSE_MODEL = "gen_ai.response.model"
FINISH_REASONS = "gen_ai.response.finish_reasons"
TIME_TO_FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_creation.input_tokens"
REASONING_TOKENS = "gen_ai.usage.reasoning.output_tokens"

SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
TOOL_DEFINITIONS = "gen_ai.tool.definitions"

TOOL_NAME = "gen_ai.tool.name"
TOOL_TYPE = "gen_ai.tool.type"
TOOL_CALL_ID = "gen_ai.tool.call.id"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
TOOL_RESULT = "gen_ai.tool.call.result"

ERROR_TYPE = "error.type"
HTTP_STATUS = "http.response.status_code"
EXCEPTION = "exception"
EXCEPTION_TYPE = "exception.type"
EXCEPTION_MESSAGE = "exception.message"
EXCEPTION_STACKTRACE = "exception.stacktrace"

TOKEN_USAGE_METRIC = "gen_ai.client.token.usage"
DURATION_METRIC = "gen_ai.client.operation.duration"
FIRST_CHUNK_METRIC = "gen_ai.client.operation.time_to_first_chunk"
LATER_CHUNK_METRIC = "gen_ai.client.operation.time_per_output_chunk"
CALLS_METRIC = "stackllm.calls"
TOOL_CALLS_METRIC = "stackllm.tool.calls"
TOKEN_TYPE = "gen_ai.token.type"

PROVIDER = "stackllm.provider"
MODEL = "stackllm.model"
ATTEMPT = "stackllm.attempt"
REQUEST_ID = "stackllm.request_id"
ANSWERED_BY = "stackllm.response.provider"
ANSWERING_MODEL = "stackllm.response.model"
FINISH_REASON = "stackllm.response.finish_reason"
CACHED = "stackllm.response.cached"
FELL_BACK = "stackllm.fell_back"
COST = "stackllm.cost.usd"
TOOL_OUTCOME = "stackllm.tool.outcome"
