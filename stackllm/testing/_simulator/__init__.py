"""The simulator: a script of steps, played in each vendor's wire format."""
