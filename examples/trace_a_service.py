"""Trace a service: each request it handles is one trace, with the model's attempts and tools in it.

It runs offline, against a simulated model that is overloaded once, and prints the spans. To send
them to a collector, call `stackllm.otlp.setup("support")` in place of `collect_spans()`.
"""

import asyncio
import re

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from stackllm import Anthropic, Client
from stackllm.middleware import ToolLoop, default_layers
from stackllm.testing import Simulator, call, fail, say

SHOWN = ("error.type", "gen_ai.usage.input_tokens", "gen_ai.tool.call.arguments")
tracer = trace.get_tracer("support")


def collect_spans() -> InMemorySpanExporter:
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


def hide_emails(text: str) -> str:
    return re.sub(r"[\w.+-]+@[\w-]+(\.[\w-]+)+", "[email]", text)


def latest_order(email: str) -> str:
    """The state of a customer's latest order."""
    with tracer.start_as_current_span("SELECT orders"):
        return "shipped on Monday"


async def handle(client: Client, ticket: str, question: str) -> str:
    with tracer.start_as_current_span("POST /tickets"):
        response = await client.complete(question, context={"conversation_id": ticket})
        return response.text


def print_tree(spans, parent=None, indent=""):
    for span in sorted(spans, key=lambda span: span.start_time):
        if span.parent == parent:
            facts = [f"{name}={span.attributes[name]}" for name in SHOWN if name in span.attributes]
            print(indent + span.name, *facts, *(f"<{event.name}>" for event in span.events))
            print_tree(spans, span.context, indent + "  ")


async def main() -> None:
    exporter = collect_spans()
    script = Simulator(
        fail(529), call("latest_order", email="buyer@example.com"), say("It shipped on Monday.")
    )
    provider = Anthropic("claude-opus-4-6", transport=script, config={"max_tokens": 1024})
    layers = default_layers(content=True, redact=hide_emails).add(ToolLoop([latest_order]))
    async with Client(provider, layers=layers) as client:
        print(await handle(client, "T-1042", "Where is my order? I am buyer@example.com."), "\n")
    print_tree(exporter.get_finished_spans())


if __name__ == "__main__":
    asyncio.run(main())
