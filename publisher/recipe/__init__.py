"""Recipes and the catalogue: as written, and resolved."""
