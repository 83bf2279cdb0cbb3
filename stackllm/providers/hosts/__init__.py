"""Where a wire format is served, and how a request authenticates there."""
