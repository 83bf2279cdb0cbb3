"""Token estimates, reservations and prices, shared by `RateLimit`, `Budget` and `Cost`."""
