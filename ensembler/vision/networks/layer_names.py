"""Layer names that are valid on every Keras backend. PyTorch rejects a parameter whose path contains a dot."""

import json
import re

_NAME_FIELD = re.compile(r'"name": "([^"\\]*\.[^"\\]*)"')


def escape_layer_name(name: str) -> str:
    """Return the Keras layer name for a PyTorch module path: `layer3.1` becomes `layer3-1`."""
    return name.replace(".", "-")


def unescape_layer_name(name: str) -> str:
    """Invert `escape_layer_name`. A PyTorch module path contains no hyphen."""
    return name.replace("-", ".")


def escape_architecture(architecture: str) -> str:
    """Escape the layer names in the output of `Model.to_json`, and every reference to them."""
    for name in dict.fromkeys(_NAME_FIELD.findall(architecture)):
        if (escaped := json.dumps(escape_layer_name(name))) not in architecture:  # Names must stay unique.
            architecture = architecture.replace(json.dumps(name), escaped)
    return architecture
