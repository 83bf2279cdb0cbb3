"""What Bedrock's two APIs share: errors, and the framing of streams."""

from ..._records.errors import BillingError, ContextOverflowError
from ..._util.json import Json
from .. import _event_stream
from .anthropic import AnthropicService
from .steps import Rejection
from .vendor import to_bytes

_EXCEPTIONS = {
    401: "UnrecognizedClientException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    424: "ModelErrorException",
    429: "ThrottlingException",
    500: "InternalServerException",
}
_NO_PAYMENT = (
    "Model access is denied due to INVALID_PAYMENT_INSTRUMENT: "
    "A valid payment instrument must be provided."
)


class BedrockRuntime(AnthropicService):
    """Both APIs are simulated by translating to and from the Messages format."""

    request_id_header = "x-amzn-requestid"
    stream_type = _event_stream.CONTENT_TYPE
    named_failures = {  # noqa: RUF012
        BillingError: (403, _NO_PAYMENT, None),
        ContextOverflowError: (400, "Input is too long for requested model.", None),
    }

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        usual = "ServiceUnavailableException" if status >= 500 else "ValidationException"
        return {"__type": code or _EXCEPTIONS.get(status, usual), "message": message}

    def error_reply(self, error: Json) -> tuple[dict[str, str], Json]:
        name = f"{error['__type']}:http://internal.amazon.com/coral/com.amazon.bedrock/"
        return {"x-amzn-errortype": name}, {"message": error["message"]}

    def error_frame(self, error: Json) -> bytes:
        name = error["__type"]
        headers = {":message-type": "exception", ":exception-type": name[0].lower() + name[1:]}
        return _frame(headers, {"message": error["message"]})

    def wait_headers(self, seconds: float) -> dict[str, str]:
        return {"x-amz-retry-after": f"{seconds * 1000:.0f}"}

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(400, "The provided model identifier is invalid.")

    def count(self, tokens: int) -> Json:
        return {"inputTokens": tokens}


def event(name: str, fields: Json) -> bytes:
    return _frame({":message-type": "event", ":event-type": name}, fields)


def _frame(headers: dict[str, str], fields: Json) -> bytes:
    return _event_stream.frame({**headers, ":content-type": "application/json"}, to_bytes(fields))
