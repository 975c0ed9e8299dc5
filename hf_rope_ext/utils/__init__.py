"""Utilities shared by all features."""
