from pydantic import Field, create_model

from ensembler import Registry
from ensembler.data.field_descriptions import get_field_descriptions
from ensembler.data.options import Options
from ensembler.recipe.schema import build_json_schema


class Base(Options):
    inherited: int = 0
    """From the base."""
    overridden: int = 0
    """Replaced."""
    undocumented: int = 0


class Derived(Base):
    overridden: int = 1
    """Two
    lines."""
    explicit: int = Field(0, description="From the field.")


def test_field_descriptions_follow_inheritance():
    expected = {"inherited": "From the base.", "overridden": "Two\nlines.", "explicit": "From the field."}
    assert get_field_descriptions(Derived) == expected
    assert get_field_descriptions(create_model("Generated", __base__=Derived, extra=(int, 0))) == expected


def test_json_schema_describes_options():
    definitions = build_json_schema(Registry.installed())["$defs"]
    assert definitions["Auto"]["properties"]["stack"]["description"].startswith("Whether to try stacking")
