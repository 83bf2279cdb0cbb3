"""Programs on botocore under `patch()`, with made-up credentials."""

import io
import json

import botocore.session
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError, ConnectionClosedError, ReadTimeoutError

from stackllm.testing import FakeClock, Simulator, disconnect, fail, serve, stall

CALL = {
    "modelId": "us.amazon.nova-pro-v1:0",
    "messages": [{"role": "user", "content": [{"text": "Hi"}]}],
}


def aws(service, url="http://127.0.0.1:9"):
    return botocore.session.Session().create_client(
        service,
        region_name="us-east-1",
        endpoint_url=url,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=Config(retries={"total_max_attempts": 1}),
    )


@pytest.fixture(scope="module")
def bedrock():
    return aws("bedrock-runtime")


def test_converse_is_answered_buffered_and_streamed(bedrock):
    with Simulator("Whole.", "In pieces.").patch() as simulator:
        assert bedrock.converse(**CALL)["output"]["message"]["content"] == [{"text": "Whole."}]
        events = bedrock.converse_stream(**CALL)["stream"]
        deltas = [e["contentBlockDelta"]["delta"] for e in events if "contentBlockDelta" in e]
    assert "".join(delta["text"] for delta in deltas) == "In pieces."
    assert simulator.calls[0].text == "Hi"


@pytest.mark.parametrize("as_body", [bytes, io.BytesIO])
def test_invoke_model_is_answered(bedrock, as_body):
    body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9}
    data = json.dumps(body | {"messages": [{"role": "user", "content": "Hi"}]}).encode()
    with Simulator("Invoked.").patch():
        reply = bedrock.invoke_model(modelId="us.anthropic.claude-opus-4-6-v1", body=as_body(data))
    assert json.load(reply["body"])["content"][0]["text"] == "Invoked."


def test_failures_are_botocores_own(bedrock):
    with Simulator(fail(429), disconnect(), stall(), clock=FakeClock()).patch():
        with pytest.raises(ClientError, match="ThrottlingException"):
            bedrock.converse(**CALL)
        with pytest.raises(ConnectionClosedError):
            bedrock.converse(**CALL)
        with pytest.raises(ReadTimeoutError):
            bedrock.converse(**CALL)


def test_another_aws_service_passes():
    other = Simulator()
    with serve(other) as url, Simulator().patch() as simulator, pytest.raises(ClientError):
        aws("sqs", url).list_queues()
    assert (len(other.requests), simulator.requests) == (1, [])
