"""flash-attn 2.8's public functions. docs/integrations.md lists the differences."""

import sys
from importlib import import_module

from attnkit.compat.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from attnkit.errors import AttnkitError

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]

_MODULES = ("", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary")


def install() -> None:
    """Makes `import flash_attn` give this package, for code that cannot be edited."""
    if sys.modules.get("flash_attn") not in (None, sys.modules[__name__]):
        raise AttnkitError("flash_attn is already imported; call install() before its first import")
    for module in _MODULES:
        sys.modules["flash_attn" + module] = import_module(__name__ + module)
