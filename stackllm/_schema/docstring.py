"""Splitting a docstring into its parameters' descriptions and everything else."""

import re
from collections.abc import Collection

_SECTIONS = "Args|Arguments|Parameters|Returns|Raises|Yields"
_FIRST_SECTION = re.compile(
    rf"^(?:(?:{_SECTIONS})(?::|\n-+)$|:(?:param|return|raise))", re.MULTILINE
)
_HEADING = r"(?:(?:Keyword|Other) )?(?:Args|Arguments|Parameters)"
_GOOGLE_SECTION = re.compile(rf"^({_HEADING}:\n)((?:(?: +.*)?\n)*)", re.MULTILINE)
_NUMPY_SECTION = re.compile(rf"^({_HEADING}\n-+\n)((?:(?!.+\n-+\n).*\n)*)", re.MULTILINE)
# Each entry captures its text with the more deeply indented lines that continue it.
_GOOGLE_ENTRY = re.compile(
    r"^(?P<indent> +)\*{0,2}(?P<names>\w+)(?: ?\(.*?\))?:(?P<text>.*(?:\n+(?P=indent) +\S.*)*)\n",
    re.MULTILINE,
)
_NUMPY_ENTRY = re.compile(
    r"^\*{0,2}(?P<names>\w+(?:, ?\w+)*)(?: ?:.*)?(?P<text>(?:\n+ +\S.*)*)\n", re.MULTILINE
)
_SPHINX_ENTRY = re.compile(
    r"^:param (?:[^:\n]+ )?(?P<names>\w+):(?P<text>.*(?:\n+ +\S.*)*)\n", re.MULTILINE
)
_SPHINX_TYPE = re.compile(r"^:(?:type \w+|rtype):.*\n", re.MULTILINE)


def split_docstring(doc: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The docstring less its entries for `parameters`, and those entries by name.

    It reads the Google, NumPy and Sphinx styles. Whatever it can't place stays in the first part,
    so that the model still sees it.
    """
    first = _FIRST_SECTION.search(doc)
    if first is None:
        return doc.strip(), {}
    described: dict[str, str] = {}

    def take(entry: re.Match[str]) -> str:
        names = re.findall(r"\w+", entry["names"])
        if any(name not in parameters or name in described for name in names):
            return entry[0]
        described.update(dict.fromkeys(names, " ".join(entry["text"].split())))
        return ""

    def without_entries(section: re.Match[str], entry: re.Pattern[str]) -> str:
        left = entry.sub(take, section[2])
        return section[1] + left if left.strip() else ""

    rest = _SPHINX_TYPE.sub("", _SPHINX_ENTRY.sub(take, doc[first.start() :] + "\n"))
    rest = _GOOGLE_SECTION.sub(lambda section: without_entries(section, _GOOGLE_ENTRY), rest)
    rest = _NUMPY_SECTION.sub(lambda section: without_entries(section, _NUMPY_ENTRY), rest)
    return f"{doc[: first.start()].strip()}\n\n{rest.strip()}".strip(), described
