"""Token estimates, reservations and prices, shared by `RateLimit` and `Budget`."""
