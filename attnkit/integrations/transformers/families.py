"""Reads a model family's source, to learn which masks and which keywords its attention uses."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Literal

import torch
from transformers import AttentionInterface, PreTrainedModel

_Form = Literal["implicit", "bool", "additive", "refused"]
"""The mask that a family needs, from least to most demanding: a bool mask or None; always a bool
mask; the additive mask of `eager`; none that attnkit can give.
"""
_FORMS: tuple[_Form, ...] = ("implicit", "bool", "additive", "refused")

# A model with this test handles a missing mask only under the name "sdpa", so under ours it must
# always get one.
_TESTS_FOR_SDPA = re.compile(r"""_attn_implementation\s*==\s*["']sdpa["']""")

_forms: dict[type, _Form] = {}
_keywords: dict[str, frozenset[str] | None] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def form_for(config_class: type) -> _Form:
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


def modules_of(model: Any) -> list[ModuleType]:
    """The modules that define a model's class and its ancestors."""
    ancestors = (base for base in model.__mro__ if PreTrainedModel in base.__mro__[1:])
    return [sys.modules[base.__module__] for base in ancestors if base.__module__ in sys.modules]


def _form_of(model: Any) -> _Form:
    modules = modules_of(model)
    if any(map(_defines_attention, modules)) and not any(map(_looks_attention_up, modules)):
        return "refused"
    # Some families refuse SDPA only because it has no softcap or sinks. They pass any mask on to
    # attention untouched.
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
    return _TESTS_FOR_SDPA.search(_source(module)) is not None


def _source(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return ""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_stray(layer: type, keyword: str) -> bool:
    """Whether a keyword is sure to be just passing through, as a column of the batch does.

    That is so if the family neither adds it to the attention call nor reads it in its own eager
    function.
    """
    names = [base.__module__ for base in layer.__mro__ if base not in torch.nn.Module.__mro__]
    for name in names:
        if name not in _keywords:
            _keywords[name] = _attention_keywords(sys.modules.get(name))
    known = [keywords for name in names if (keywords := _keywords[name]) is not None]
    return bool(known) and not any(keyword in keywords for keywords in known)


def _attention_keywords(module: ModuleType | None) -> frozenset[str] | None:
    """None for a module that has no eager function to go by."""
    members = vars(module).items() if module else ()
    eager = [_source(value) for name, value in members if name.endswith("eager_attention_forward")]
    if not eager or not all(eager):
        return None
    words: set[str] = set()
    for node in ast.walk(ast.parse("\n".join(map(textwrap.dedent, eager)))):
        if isinstance(node, ast.arg):
            words.add(node.arg)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(node.value)
    for node in ast.walk(ast.parse(_source(module))):
        if isinstance(node, ast.Call) and "attention_interface" in getattr(node.func, "id", ""):
            words |= {keyword.arg for keyword in node.keywords if keyword.arg}
    return frozenset(words)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def selects_by_mask(layer: type) -> bool:
    """Whether a sparse family puts its choice of keys into the mask, as well as passing it."""
    return hasattr(sys.modules.get(layer.__module__), "build_attention_mask_from_topk")
