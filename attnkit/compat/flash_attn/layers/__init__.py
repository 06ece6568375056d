"""flash-attn's rotary helper."""
