"""Deciding which layers become int8, from measurements in torch."""
