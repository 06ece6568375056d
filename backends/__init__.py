"""The built-in backends, one folder each. Import them as `attnkit.backends.NAME`."""
