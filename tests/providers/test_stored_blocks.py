"""What lets a cache miss on a reply that a guardrail blocked, and that 0.2 stored as a good one."""

import pytest

from stackllm import Anthropic, Bedrock, OpenAI, OpenAIResponses, Request


@pytest.mark.parametrize(
    ("vendor", "body", "blocked"),
    [
        (Anthropic, {"amazon-bedrock-guardrailAction": "INTERVENED"}, True),
        (Anthropic, {"amazon-bedrock-guardrailAction": "NONE"}, False),
        (OpenAIResponses, {"content_filters": [{"blocked": True}]}, True),
        (OpenAIResponses, {"content_filters": [{"blocked": False}]}, False),
        (OpenAI, {"amazon-bedrock-guardrailAction": "INTERVENED"}, True),
        (OpenAI, {"choices": [{"finish_reason": "stop", "native_finish_reason": "SAFETY"}]}, True),
        (OpenAI, {"choices": [{"content_filter_results": {"hate": {"filtered": True}}}]}, True),
        (OpenAI, {"choices": [{"content_filter_results": {"hate": {"filtered": False}}}]}, False),
        (OpenAI, {}, False),
    ],
)
def test_a_codec_finds_a_block_in_a_stored_body(vendor, body, blocked):
    assert vendor("m").codec.reports_block(body) is blocked


def test_a_call_under_a_bedrock_guardrail_no_longer_has_its_old_fingerprint():
    provider = Anthropic(
        "us.anthropic.claude-opus-4-6-v1", host=Bedrock(region="us-east-1"), api_key="k"
    )
    guardrail = {"X-Amzn-Bedrock-GuardrailIdentifier": "g", "X-Amzn-Bedrock-GuardrailVersion": "1"}

    def fingerprint(headers):
        return provider.fingerprint(
            Request(provider, "Hi", config={"max_tokens": 9}, headers=headers)
        )

    assert fingerprint({}) == "4e964eeb06c27c66cd469cdd49391339f481b75c4f680a665b77a4bdd5873657"
    assert (
        fingerprint(guardrail) != "c2c3b1ac4b1f9ec1345e233fdc5c6328346568bcc0c0cd8d903ac0be024a8deb"
    )
