"""A document is estimated by its length, which is read from the file."""

import io
import zipfile
import zlib

import pytest

import stackllm as s
from stackllm._records import pages as counting
from stackllm.middleware import Budget, Price
from stackllm.testing import Simulator
from stackllm_middleware._shared.media import files_in
from tests.media_samples import PDF, WORD, b64, saved

PAGE = b"<</Type /Page /Parent 1 0 R>>\n"


def pdf(*objects):
    return b"%PDF-1.7\n\xff<</Type /Pages>>\n" + b"".join(objects) + b"%%EOF"


def packed(content):
    header = b"<</Type/ObjStm/Filter/FlateDecode>>stream\r\n"
    return header + zlib.compress(content) + b"endstream\n"


def docx(text):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("[Content_Types].xml", "<x/>")
        archive.writestr("word/document.xml", text)
        archive.writestr("word/styles.xml", "unread " * 10_000)
    return file.getvalue()


def tokens(block, wire_format):
    return sum(file.tokens for file in files_in(s.UserMessage(content=[block]), wire_format))


@pytest.mark.parametrize(
    ("data", "media_type", "pages"),
    [
        (pdf(PAGE * 40), None, 40),
        (pdf(PAGE, packed(PAGE * 30), packed(PAGE * 9)), None, 40),
        (pdf(b"<</Type/ObjStm>>stream\nencrypted"), None, None),
        (docx(f"<w:p><w:t>{'word ' * 80}</w:t></w:p>" * 990), WORD, 50),
        (docx("<w:t>Hello</w:t>")[:-30], WORD, None),
    ],
    ids=["plain", "compressed", "encrypted", "word", "damaged"],
)
def test_pages_are_counted(data, media_type, pages):
    assert s.DocumentBlock.from_bytes(data, media_type).count_pages() == pages


@pytest.mark.parametrize("shift", [0, 5, 20, 40, 70])
def test_an_object_at_the_edge_of_a_chunk_counts_once(shift):
    data = pdf(bytes(counting._CHUNK_BYTES - 27 - shift), PAGE, packed(PAGE), PAGE)
    assert counting.pages_in(io.BytesIO(data), "application/pdf") == 3


def test_only_so_much_of_a_file_is_unpacked(monkeypatch):
    monkeypatch.setattr(counting, "_MAX_INFLATED_BYTES", 200_000)
    data = pdf(packed(PAGE.ljust(100_000)) * 50)
    assert counting.pages_in(io.BytesIO(data), "application/pdf") == 2


@pytest.mark.parametrize(
    "block",
    [
        s.DocumentBlock.from_bytes(pdf(PAGE * 40)),
        s.DocumentBlock.from_bytes(PDF.ljust(2_000_000)),
        s.DocumentBlock.from_url("https://example.com/a.pdf", pages=40),
        s.OpaqueBlock(data={"source": {"data": b64(pdf(PAGE * 40))}}),
    ],
)
def test_each_page_counts_at_the_vendors_rate(block):
    assert (tokens(block, "anthropic"), tokens(block, "gemini")) == (120_000, 22_400)


async def test_an_upload_keeps_its_pages_in_storage(tmp_path):
    client = s.Client(s.Anthropic("m", api_key="k", transport=Simulator()))
    block = await client.upload(saved(tmp_path, "a.pdf", pdf(packed(PAGE * 40))))
    assert tokens(s.DocumentBlock(**block.to_dict()), "anthropic") == 120_000


async def test_a_budget_refuses_a_pdf_that_it_cannot_pay_for():
    simulator = Simulator("Read.")
    budget = Budget(usd=0.25, prices={"m": Price(input=5, output=25)})
    client = s.Client(s.Anthropic("m", api_key="k", transport=simulator), layers=[budget])
    with pytest.raises(s.BudgetExceededError):
        await client.complete([s.UserMessage(content=[pdf(PAGE * 40)])], max_tokens=100)
    assert not simulator.requests
    short = await client.complete([s.UserMessage(content=[pdf(PAGE * 4)])], max_tokens=100)
    assert short.text == "Read."
