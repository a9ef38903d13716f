"""The JSON Schema of a config file.

pydantic's own describes a finished Config. A file may also hold shorthands and other spellings, and may lack any key,
since another file can add it. Rules that tie several keys together are left to the loader.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from scaletrain.config.reference.meanings import meanings
from scaletrain.config.schema import SCHEMA_KEY, CallbackConfig, CompileMode, Config
from scaletrain.config.sections.base import Section, bare_name, listed
from scaletrain.config.sections.optimizer import (
    KEYS_BESIDE_A_CLASS,
    OWN_SCHEDULES,
    OpenSection,
    ScheduleConfig,
)

Schema = dict[str, Any]

# Listed here, since importing torch to ask takes seconds.
TORCH_SCHEDULERS = (
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
)
_USUAL_ARGUMENTS = ("weight_decay", "betas", "eps", "momentum")  # offered to complete, since any key may stand there
_IMPORT_PATH = {"type": "string", "pattern": "[:.]"}
_LINK = re.compile(r"\[([^][]+)\]\([\w./#-]+\)")  # into the manual, which an editor can't follow
# pydantic leaves its own word for a bound that is added to a type with a validator.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def schema_text() -> str:
    """The schema as a file holds it."""
    return json.dumps(config_schema(), indent=2) + "\n"


def config_schema() -> Schema:
    """In draft 7, which editors know best."""
    generator = _FileSchema()
    schema = generator.generate(Config.__pydantic_core_schema__)
    definitions = schema["$defs"]
    # A few keys take more than their types say.
    schema["properties"]["compile"] = {
        "anyOf": [{"type": "boolean"}, _any_spelling(get_args(CompileMode)), {"$ref": "#/$defs/CompileConfig"}],
        "default": False,
    }
    scheduler_class = {"anyOf": [_any_spelling(TORCH_SCHEDULERS), _IMPORT_PATH]}
    schedule = definitions["ScheduleConfig"]
    schedule["properties"]["type"] = {"anyOf": [_any_spelling(OWN_SCHEDULES), scheduler_class], "default": "constant"}

    for name, definition in definitions.items():
        _complete(definition, generator.sections[name], f"#/$defs/{name}")
    _complete(schema, Config, "#")
    _open_to_arguments(schedule, scheduler_class)
    schema["properties"][SCHEMA_KEY] = {"type": "string", "description": "Where an editor finds this schema."}
    return {SCHEMA_KEY: "http://json-schema.org/draft-07/schema#", "title": "scaletrain config"} | schema


class _FileSchema(GenerateJsonSchema):
    """pydantic's generator, told what the loader does with a value before it checks it."""

    def __init__(self) -> None:
        super().__init__()
        self.sections: dict[str, Any] = {}

    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        return value  # in the manual's order

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def literal_schema(self, schema: core_schema.LiteralSchema) -> Schema:
        return _any_spelling(schema["expected"])

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        inner = super().function_before_schema(schema)
        if schema["function"]["function"] is listed:
            single = {"type": ["string", "integer"], "allOf": [inner["items"]]}
            return {"anyOf": [inner, single]}
        return inner

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        self.sections[schema["cls"].__name__] = schema["cls"]
        result = super().model_schema(schema)
        del result["title"]
        return result


def _complete(schema: Schema, section: type[Section], pointer: str) -> None:
    """Add the section's descriptions, other spellings and shorthands to its `schema`, which is at `pointer`."""
    keys = schema["properties"]
    texts = meanings(section)
    for key, field in section.model_fields.items():
        text = texts.get(key) or field.annotation.__doc__ or ""
        keys[key]["description"] = _LINK.sub(r"\1", text)
        if isinstance(field.default, Section):
            del keys[key]["default"]  # an editor would write it out whole
        for ours, theirs in _BOUNDS.items():
            if ours in keys[key]:
                keys[key][theirs] = keys[key].pop(ours)
    if issubclass(section, OpenSection):
        keys |= {key: {"description": "Goes to the optimizer's constructor."} for key in _USUAL_ARGUMENTS}
    if section is not CallbackConfig:  # an item of a list is not merged, so it has to be whole
        schema.pop("required", None)
    schema["patternProperties"] = {
        _other_spellings(key): {"$ref": f"{pointer}/properties/{key}"} for key in section.model_fields
    }

    bare_values: list[Schema] = []
    if section.shorthand:
        bare_values.append({"$ref": f"{pointer}/properties/{section.shorthand}"})
    with suppress(ValidationError):
        section.model_validate(True)
        bare_values.append({"type": "boolean"})
    if bare_values:
        schema["anyOf"] = [*bare_values, {"type": schema.pop("type")}]  # an editor reports on the first


def _open_to_arguments(schedule: Schema, scheduler_class: Schema) -> None:
    """Beside a class, any key may stand, and `mode` or `gamma` has that class's meaning."""
    keys = schedule["properties"]
    spellings = schedule["patternProperties"]
    ours_only = [key for key in keys if key not in KEYS_BESIDE_A_CLASS]
    schedule["if"] = {"patternProperties": {f"^{_any_case('type')}$": {"not": scheduler_class}}}
    schedule["then"] = {
        "properties": dict.fromkeys(keys, True) | {key: keys.pop(key) for key in ours_only},
        "patternProperties": dict.fromkeys(spellings, True),
        "additionalProperties": schedule.pop("additionalProperties"),
    }
    for key in ours_only:
        del spellings[_other_spellings(key)]
        pointer = f"#/$defs/{ScheduleConfig.__name__}/then/properties/{key}"
        schedule["then"]["patternProperties"][_other_spellings(key)] = {"$ref": pointer}


def _any_spelling(names: Sequence[str]) -> Schema:
    """The names, for an editor to offer, and a pattern for them in any letter case and with any separators."""
    separators = "[-_ ]*"
    patterns = [separators.join(map(_any_case, bare_name(name))) for name in names]
    spelled = {
        "type": "string",
        "pattern": f"^({'|'.join(patterns)})$",
        "patternErrorMessage": f"Choose from: {', '.join(names)}.",  # which editors show in place of the pattern
    }
    return {"anyOf": [{"enum": list(names)}, spelled]}


def _other_spellings(key: str) -> str:
    """The pattern for `key` in another letter case, or with hyphens."""
    return f"^(?!{key}$){_any_case(key).replace('_', '[-_]')}$"


def _any_case(text: str) -> str:
    """A schema's patterns have no flag for that."""
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", text)
