"""Measuring: `attnkit bench` and `attnkit tune`. Importing this package does not load torch."""
