"""Fetching a published variant, and verifying it."""
