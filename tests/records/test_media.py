import base64
import contextlib
import io
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stackllm import (
    AudioBlock,
    DocumentBlock,
    ImageBlock,
    InlineSource,
    InvalidRequestError,
    UserMessage,
    VideoBlock,
    dump_messages,
    load_messages,
)
from tests import media_samples as m
from tests.media_samples import saved


@pytest.mark.parametrize(
    ("name", "media_type"),
    [("a.png", "image/png"), ("IMG_1.JPG", "image/jpeg"), ("my cat.v2.webp", "image/webp")],
)
def test_an_images_extension_gives_its_type(tmp_path, name, media_type):
    block = ImageBlock.from_path(saved(tmp_path, name, b"\x89\x00"), detail="low")
    assert block == ImageBlock.from_bytes(b"\x89\x00", media_type, detail="low")
    assert base64.b64decode(block.source.base64_data) == b"\x89\x00"


def test_a_pdf_is_sent_as_it_is_under_its_name(tmp_path):
    block = DocumentBlock.from_path(str(saved(tmp_path, "Q3.PDF", b"%PDF-1.7\xff")))
    assert block == DocumentBlock.from_bytes(b"%PDF-1.7\xff", title="Q3.PDF")
    assert block.source.type == "inline"


@pytest.mark.parametrize(
    "data", ["café\nau lait".encode(), "\ufeffcafé\nau lait".encode(), "café\r\nau lait".encode()]
)
def test_a_text_file_reads_the_same_however_it_was_saved(tmp_path, data):
    block = DocumentBlock.from_path(saved(tmp_path, "notes.md", data))
    assert block == DocumentBlock.from_text("café\nau lait", title="notes.md")


@pytest.mark.parametrize(
    ("read", "name", "data", "cause"),
    [
        (ImageBlock.from_path, "scan.tiff", b"II*", "doesn't end in .png"),
        (ImageBlock.from_path, "blank.png", b"", "blank.png is empty"),
        (DocumentBlock.from_path, "old.txt", "café".encode("cp1252"), "old.txt isn't UTF-8"),
        (DocumentBlock.from_path, "wide.txt", "café".encode("utf-16"), "wide.txt isn't UTF-8"),
    ],
)
def test_an_unusable_file_is_refused_with_the_cause(tmp_path, read, name, data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read(saved(tmp_path, name, data))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidRequestError, match=r"gone\.png: No such file"):
        ImageBlock.from_path(tmp_path / "gone.png")


def test_inline_data_stays_out_of_reprs():
    assert len(repr(ImageBlock.from_bytes(b"x" * 10_000, "image/png"))) < 100


JPEG = b"\xff\xd8\xff\xe0" + b"\xfb\xff" * 60
JPEG_64 = base64.b64encode(JPEG).decode()


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: ImageBlock.from_path(saved(folder, "a.png", JPEG)),
        lambda folder: ImageBlock.from_path(saved(folder, "upload", JPEG)),
        lambda folder: UserMessage(content=[saved(folder, "a.txt", JPEG)]).content[0],
        lambda _: UserMessage(content=[JPEG]).content[0],
        lambda _: ImageBlock.from_bytes(JPEG, "image/png"),
        lambda _: ImageBlock.from_bytes(io.BytesIO(JPEG)),
        lambda _: ImageBlock.from_bytes(JPEG_64),
        lambda _: ImageBlock.from_bytes(base64.encodebytes(JPEG)),
        lambda _: ImageBlock.from_bytes(base64.urlsafe_b64encode(JPEG).decode().rstrip("=")),
        lambda _: ImageBlock.from_url(f"data:image/png;name=a.png;base64,{JPEG_64}"),
        lambda _: ImageBlock(source=InlineSource(base64_data=f"data:;base64,{JPEG_64}")),
        lambda _: ImageBlock(source={"type": "inline", "base64_data": JPEG_64}, media_type="png"),
    ],
)
def test_an_image_is_what_its_bytes_say_however_it_is_held(tmp_path, make):
    block = make(tmp_path)
    assert (block.media_type, block.source) == ("image/jpeg", InlineSource(base64_data=JPEG_64))


def test_a_document_is_what_its_bytes_say(tmp_path):
    pdf = DocumentBlock.from_bytes(b"%PDF-1.7", "text/plain")
    assert pdf.source.type == "inline"
    assert DocumentBlock.from_path(saved(tmp_path, "download", b"%PDF-1.7")).source == pdf.source
    assert DocumentBlock.from_url(f"data:;base64,{pdf.source.base64_data}") == pdf
    assert DocumentBlock.from_path(saved(tmp_path, "a.pdf", b"1,2")).source.text == "1,2"
    assert DocumentBlock.from_bytes(b"{}", "application/json").source.text == "{}"
    assert DocumentBlock.from_url("data:text/csv,1%2C2").source.text == "1,2"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ImageBlock.from_bytes(b"%PDF-1.7", "image/png"), "as a DocumentBlock"),
        (lambda: ImageBlock.from_bytes(b"<!DOCTYPE html>404", "image/png"), "text/html"),
        (lambda: DocumentBlock.from_bytes(JPEG), "as an ImageBlock"),
        (lambda: ImageBlock.from_bytes("cat.png"), "use from_path"),
        (lambda: ImageBlock.from_bytes(io.StringIO("x")), "binary mode"),
        (lambda: ImageBlock.from_path("https://example.com/cat.png"), "use from_url"),
    ],
)
def test_media_of_another_kind_is_refused_with_the_fix(make, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        make()


@pytest.mark.parametrize(
    ("name", "data", "kind", "media_type"),
    [
        ("call.mp3", m.WAV, AudioBlock, "audio/wav"),
        ("call", m.MP3, AudioBlock, "audio/mpeg"),
        ("call.m4a", m.MP4, AudioBlock, "audio/mp4"),
        ("clip.pdf", m.MP4, VideoBlock, "video/mp4"),
        ("memo", m.DOCX, DocumentBlock, m.WORD),
        ("memo.docx", m.zipped("customXml/a.xml", "word/document.xml"), DocumentBlock, m.WORD),
        ("scan", b"junk\n%PDF-1.4\n%%EOF", DocumentBlock, "application/pdf"),
        ("cars.csv", b"BMW,3", DocumentBlock, "text/plain"),
        ("trees.md", b"ID3 builds a tree.", DocumentBlock, "text/plain"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_file_is_what_its_bytes_say_and_survives_storage(
    tmp_path, name, data, kind, media_type
):
    history = [UserMessage(content=[path := saved(tmp_path, name, data)])]
    [block] = history[0].content
    assert (block, block.content_type) == (kind.from_path(path), media_type)
    assert (block.to_bytes(), block.size) == (data, len(data))
    assert load_messages(dump_messages(history)) == pickle.loads(pickle.dumps(history)) == history


def test_a_browsers_recording_is_audio_though_its_container_is_videos():
    assert AudioBlock.from_bytes(m.WEBM).media_type == "audio/webm"


def test_a_pdf_is_stored_as_it_always_was():
    stored = {"type": "document", "source": {"type": "inline", "base64_data": m.b64(m.PDF)}}
    assert DocumentBlock.from_bytes(m.PDF, "application/pdf").to_dict() == stored


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: AudioBlock.from_bytes(m.PNG), "as an ImageBlock"),
        (lambda: VideoBlock.from_bytes(m.WAV), "as an AudioBlock"),
        (lambda: DocumentBlock.from_bytes(m.MP4), "as a VideoBlock"),
        (lambda: AudioBlock.from_bytes(b"\0\1"), "needs a media_type, such as 'audio/wav'"),
        (lambda: VideoBlock.from_url("gs://b/c.mp4").to_bytes(), "only a reference"),
    ],
)
def test_audio_and_video_that_cannot_be_used_are_refused_with_the_fix(make, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        make()


def test_a_file_that_no_request_could_hold_is_refused_unread(tmp_path):
    with (tmp_path / "film.mp4").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(InvalidRequestError, match=r"over 100 MiB.* client\.upload"):
        VideoBlock.from_path(file.name)


@given(
    st.sampled_from([m.MP4, m.DOCX, m.WEBM, m.PNG, m.WAV, b""]),
    st.integers(0, 40),
    st.binary(max_size=40),
)
def test_a_damaged_file_is_a_block_or_our_error(start, length, rest):
    with contextlib.suppress(InvalidRequestError):
        history = [UserMessage(content=[start[:length] + rest])]
        assert load_messages(dump_messages(history)) == history
