"""The frameworks' own tracing is off. Like every test, these can reach only loopback."""

import os

for name in list(os.environ):
    if name.startswith(("LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "PYDANTIC_AI_")):
        del os.environ[name]
os.environ |= {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "true"}
