"""JSON Schema and Python types: walking, validating and deriving schemas."""
