"""Registries: two kinds of storage behind one interface, and releases on top of it."""
