"""Other libraries' interfaces, translated into attnkit's calls."""

from attnkit.compat.sdpa import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
