"""Measures and fits the table by which `cuda` chooses its dense tiles. It is for maintainers."""
