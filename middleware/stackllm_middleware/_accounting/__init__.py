"""The meter that `Budget`, `RateLimit`, `Cost` and `Tracing` share. Start at meter.py."""
