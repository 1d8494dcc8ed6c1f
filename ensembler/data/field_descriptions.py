"""The descriptions of options, which are the docstrings below their fields.

Pydantic's `use_attribute_docstrings` reads them when a class is defined, which would be a third of every start-up.
"""

import ast
import inspect
import textwrap
from functools import cache
from itertools import pairwise

from pydantic import BaseModel


def get_field_descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Return by name the description of each field that has one, in `model` or a base class."""
    docstrings: dict[str, str] = {}
    for base in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        docstrings |= _parse_attribute_docstrings(base)
    descriptions = {name: field.description or docstrings.get(name) for name, field in model.model_fields.items()}
    return {name: description for name, description in descriptions.items() if description}


@cache
def _parse_attribute_docstrings(cls: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except (OSError, TypeError, SyntaxError):  # The class was created at run time, or in an interactive session.
        return {}
    docstrings = {}
    for statements in pairwise(getattr(definition, "body", ())):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(docstring))):
                docstrings[name] = inspect.cleandoc(docstring)
    return docstrings
