"""The built-in policies, shipped as data."""
