"""What the codecs share: history, request rules, schema dialects, extras and small readers."""
