"""The execution providers that graphs are made for."""
