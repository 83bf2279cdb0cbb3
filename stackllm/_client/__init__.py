"""The async and sync clients, and what they return."""
