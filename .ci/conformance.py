"""Run the upstream conformance check, less the one case that contradicts proposal 0037.

usage: conformance.py FOLDER_OF_CHECKS
"""

import asyncio
import importlib
import sys

# It wants a thinking block from an OpenAI-compatible server, which the proposal forbids.
# docs/conformance.md has the ruling, and tests/providers/openai/ tests what we do instead.
LEFT_OUT = "059-openai-streaming-wire/streamed_reasoning_extension_assembles_into_reasoning_block"

sys.path[0] = sys.argv[1]
check = importlib.import_module("conformance")
all_cases = check.cases
check.cases = lambda path: (case for case in all_cases(path) if case[0] != LEFT_OUT)
print(f"left out: {LEFT_OUT}")
sys.exit(asyncio.run(check.main(list(check.PROVIDERS))))
