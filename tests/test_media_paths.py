"""A file's content, given where its path belongs."""

import io
import traceback

import pytest

import stackllm as s
from tests.media_samples import PNG, b64


@pytest.mark.parametrize("given", [PNG, b64(PNG), io.BytesIO(PNG)], ids=["bytes", "base64", "file"])
@pytest.mark.parametrize("kind", [s.ImageBlock, s.DocumentBlock])
def test_the_error_names_from_bytes_and_holds_none_of_it(kind, given):
    with pytest.raises(s.InvalidRequestError, match="from_bytes") as caught:
        kind.from_path(given)
    assert b64(PNG)[:40] not in "".join(traceback.format_exception(caught.value))
