"""Helpers that serve more than one layer."""
