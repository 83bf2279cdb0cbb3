"""A prompt with `{column}` placeholders."""

import re
from collections.abc import Sequence

import typer

from .._util.json import Json
from ._tables import as_text, folded
from ._terminal import CommandError

# Not str.format, which would follow `.` and `[` in a column's name. Braces around a quote are
# left alone, so that an example of JSON needs no escaping.
_PLACEHOLDER = re.compile(r"""\{\{|\}\}|\{([^{}"'\n]+)\}""")


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = [name for name in dict.fromkeys(_PLACEHOLDER.findall(text)) if name]
        if not self.fields:
            raise typer.BadParameter(
                'it must name a column in braces, as in "Classify: {text}"', param_hint="--prompt"
            )

    def prompts(self, columns: Sequence[str], rows: Sequence[Json]) -> list[str | None]:
        """Each row's prompt, or None for a row whose named columns are all empty."""
        by_field = {field: _column_for(field, columns) for field in self.fields}
        return [self._fill({f: as_text(row.get(c)) for f, c in by_field.items()}) for row in rows]

    def _fill(self, values: dict[str, str]) -> str | None:
        if not any(value.strip() for value in values.values()):
            return None
        return _PLACEHOLDER.sub(lambda m: values[m[1]] if m[1] else m[0][0], self._text)


def _column_for(field: str, columns: Sequence[str]) -> str:
    alike = [column for column in columns if folded(column) == folded(field)]
    if not alike:
        raise CommandError(
            f"the prompt names {{{field}}}, but the columns are {list(columns)}; "
            "write {{ and }} for literal braces"
        )
    return field if field in alike else alike[0]
