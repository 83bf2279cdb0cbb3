"""Small files of each kind of medium."""

import base64
import io
import wave
import zipfile

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 2
PDF = b"%PDF-1.7\n" + bytes(range(256)) + b"%%EOF"
MP3 = b"ID3\x04\x00" + bytes(range(256))
MP4 = b"\0\0\0\x18ftypisom\0\0\0\0isommp41" + bytes(range(256))
WEBM = b"\x1aE\xdf\xa3\x9fB\x86\x81\x01B\x82\x84webm" + bytes(64)
WORD = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"


def wav(seconds=0.01, rate=16_000):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(b"\x01\xfe" * int(seconds * rate))
    return file.getvalue()


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), "<x/>")
    return file.getvalue()


WAV = wav()
DOCX = zipped("[Content_Types].xml", "_rels/.rels", "word/document.xml")


def b64(data):
    return base64.b64encode(data).decode()


def saved(folder, name, data):
    (folder / name).write_bytes(data)
    return folder / name
