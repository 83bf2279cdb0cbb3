"""Sending a bulk job's requests through a vendor's batch API."""
