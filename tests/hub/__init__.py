"""A Hugging Face Hub on loopback, for the real client to talk to over HTTP."""

from tests.hub.server import READ_TOKEN, WRITE_TOKEN, Hub

__all__ = ["READ_TOKEN", "WRITE_TOKEN", "Hub"]
