"""The policy language as a JSON Schema, for editors. It describes the clean spellings only."""

from collections.abc import Mapping

from attnkit.policy import schema
from attnkit.policy.schema import Fact, Vocabulary
from attnkit.policy.values import Integer, Json, Number


def json_schema(vocabulary: Vocabulary) -> Json:
    types = {"backend": vocabulary.backend.json()}
    when: Json = {}
    for name, fact in vocabulary.facts.items():
        when[name] = _condition(name, fact, types) | {"description": fact.help}
    when["any"] = {
        "type": "array",
        "items": _ref("when"),
        "minItems": 1,
        "description": "Alternatives, of which one must hold.",
    }
    knobs = {
        n: knob.type.json() | {"description": knob.help} for n, knob in vocabulary.knobs.items()
    }
    effects = {
        "prefer": _one_or_more(_ref("backend")),
        "avoid": _one_or_more(_ref("backend")),
        "require": _one_or_more({"enum": list(schema.REQUIREMENTS)}),
        "set": _object(knobs),
    }
    rule = {"name": {"type": "string"}, "when": _ref("when"), **effects}
    file: Json = {
        "version": {"const": schema.FORMAT_VERSION},
        "description": {"type": "string"},
        "extends": _one_or_more({"type": "string"}),
        "rules": {"type": "array", "items": _ref("rule")},
    }
    has_an_effect = {"anyOf": [{"required": [name]} for name in effects]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "attnkit policy",
        **_object(_described(file, schema.FILE_KEYS)),
        "required": ["version"],
        "$defs": {
            "rule": _object(_described(rule, schema.RULE_KEYS)) | has_an_effect,
            "when": _object(when),
            **types,
        },
    }


def _condition(name: str, fact: Fact, types: Json) -> Json:
    """Adds the fact's type to `types`, where facts of one type share it."""
    value = fact.type.json()
    if isinstance(fact.type, Integer | Number):
        bounds = _described(dict.fromkeys(schema.RANGE_KEYS, value), schema.RANGE_KEYS)
        value = {"anyOf": [value, _object(bounds)]}
    label = getattr(fact.type, "what", type(fact.type).__name__.lower())
    types[label] = value
    return _one_or_more(_ref(label), fewest=0 if name == "exactly" else 1)


def _ref(name: str) -> Json:
    return {"$ref": f"#/$defs/{name}"}


def _one_or_more(item: Json, fewest: int = 1) -> Json:
    return {"anyOf": [item, {"type": "array", "items": item, "minItems": fewest}]}


def _object(properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
        "minProperties": 1,
    }


def _described(properties: Mapping[str, Json], helps: Mapping[str, str]) -> Json:
    return {name: properties[name] | {"description": text} for name, text in helps.items()}
