"""Requests to the Hub and to links: time limits, retries, resumed downloads, and errors without secrets."""
