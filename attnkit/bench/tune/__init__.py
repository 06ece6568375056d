"""Races backends and knobs on this machine, and writes the winners as a policy."""
