"""What Chat Completions and Responses share: OpenAI's address, variables, files and batches."""

import os

from .._util.json import Json
from ._billing import openai_billing
from ._codec import Codec, custom_headers
from ._mapping.dialect import DIALECT
from ._mapping.openai_batch import OpenAIBatches
from ._uploads import OPENAI_UPLOADS

_SCOPES = {"OPENAI_ORG_ID": "openai-organization", "OPENAI_PROJECT_ID": "openai-project"}


class OpenAIBase(Codec):
    default_base_url = "https://api.openai.com/v1"
    base_url_variable = "OPENAI_BASE_URL"
    key_variables = ("OPENAI_API_KEY",)
    uploads = OPENAI_UPLOADS
    batches = OpenAIBatches()

    billing = staticmethod(openai_billing)

    def environment_headers(self) -> dict[str, str]:
        scopes = {header: os.environ.get(name, "").strip() for name, header in _SCOPES.items()}
        return {k: v for k, v in scopes.items() if v} | custom_headers("OPENAI_CUSTOM_HEADERS")

    def adapt_schema(self, schema: Json) -> Json:
        # What can't be made strict still works natively, as a schema that isn't enforced.
        return DIALECT.adapt(schema) or schema
