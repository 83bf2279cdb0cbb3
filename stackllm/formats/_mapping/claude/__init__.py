"""Claude's own rules, which hold in every wire format and on every host that serves it."""
