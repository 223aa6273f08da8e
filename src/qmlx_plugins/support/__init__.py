"""Utilities that every other package may import. Importing this package loads none of them."""
