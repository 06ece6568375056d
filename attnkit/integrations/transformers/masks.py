"""The mask function, which gives each model family the form of mask that it reads rightly."""

import inspect
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel, masking_utils

from attnkit.errors import InputError

_Form = Literal["implicit", "bool", "additive", "refused"]
"""From least to most wary: a bool mask or None, always a bool mask, the mask of `eager`, none."""
_FORMS: tuple[_Form, ...] = ("implicit", "bool", "additive", "refused")

# Such a model makes up for a missing mask only if the implementation has that very name.
_TESTS_FOR_SDPA = re.compile(r"""_attn_implementation\s*==\s*["']sdpa["']""")

_forms: dict[type, _Form] = {}


class UnsupportedModelError(InputError):
    """The model has attention code of its own, and would never call attnkit."""


def make_mask(*args: Any, config: Any = None, **kwargs: Any) -> Tensor | None:
    """`masking_utils.sdpa_mask`, or a plainer mask for a model that was not written for that."""
    form = "implicit" if config is None else _form_for(type(config))
    if form == "refused":
        raise UnsupportedModelError(
            f"{config.model_type or type(config).__name__} models compute attention themselves: "
            "they would never call attnkit and would misread its mask. Load this one with "
            'attn_implementation="eager"'
        )
    if form != "implicit":
        kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    make = masking_utils.eager_mask if form == "additive" else masking_utils.sdpa_mask
    return make(*args, config=config, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _form_for(config_class: type) -> _Form:
    if config_class not in _forms:
        models = list(_subclasses(PreTrainedModel))
        forms: list[_Form] = []
        for base in config_class.__mro__:
            forms = forms or [_form_of(model) for model in models if model.config_class is base]
        _forms[config_class] = max(forms, key=_FORMS.index, default="additive")
    return _forms[config_class]


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _form_of(model: Any) -> _Form:
    ancestors = (base for base in model.__mro__ if PreTrainedModel in base.__mro__[1:])
    modules = [sys.modules[base.__module__] for base in ancestors if base.__module__ in sys.modules]
    if any(map(_defines_attention, modules)) and not any(map(_looks_attention_up, modules)):
        return "refused"
    # Some lack SDPA only for its want of softcap or sinks, and hand any mask on untouched.
    hands_on = model._supports_flash_attn and model._supports_attention_backend
    if not (model._supports_sdpa or hands_on):
        return "additive"
    return "bool" if any(map(_tests_for_sdpa, modules)) else "implicit"


def _defines_attention(module: ModuleType) -> bool:
    return any(
        "Attention" in name
        and isinstance(value, type)
        and issubclass(value, torch.nn.Module)
        and value.__module__ == module.__name__
        for name, value in vars(module).items()
    )


def _looks_attention_up(module: ModuleType) -> bool:
    return any(isinstance(value, AttentionInterface) for value in vars(module).values())


def _tests_for_sdpa(module: ModuleType) -> bool:
    try:
        return _TESTS_FOR_SDPA.search(inspect.getsource(module)) is not None
    except (OSError, TypeError):
        return False
