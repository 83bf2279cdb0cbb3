"""One HTTP exchange: send, inflate, split into events, classify a failure."""
