"""Messages and tools in the vendors' own formats, translated to our plain dicts."""
