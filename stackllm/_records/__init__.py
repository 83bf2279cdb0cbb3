"""The values that a call is made of. Nothing here does I/O."""
