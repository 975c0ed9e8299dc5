"""Exact rotary phases, and the rotation of queries and keys."""
