"""What a model can do, as far as choosing a request's shape needs to know."""

from .record import Record


class Capabilities(Record):
    """Pass one to a provider to override only the fields given. Every default is True."""

    native_structured_output: bool = True
    forced_tool_choice: bool = True
    """Consulted for the `tool` output strategy only. Your own `tool_choice` is always sent."""
    images: bool = True
    documents: bool = True
    audio: bool = True
    video: bool = True

    def override(self, other: "Capabilities") -> "Capabilities":
        """These capabilities, with those that `other` sets. Fields that neither sets stay unset."""
        return self.model_copy(update=other.model_dump(exclude_unset=True))
