"""The wire formats, one folder each. They map values, and do no I/O."""
