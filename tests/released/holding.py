"""Sets today's JSON values against released ones. Today's may have more keys, and nothing else may differ."""

import json
import math

from tests.released.uses import FIXTURES

# float32 sums in another order, as on another CPU, move these tiny models' numbers by about 1e-6.
TOLERANCE = 1e-4


def released(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def changes(old, new, varying=(), path=""):
    """A line for each thing that is gone or has changed. The keys in `varying` need only be there."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = [f"{path}/{key} is gone" for key in old if key not in new]
        for key in old:
            if key in new and key not in varying:
                found += changes(old[key], new[key], varying, f"{path}/{key}")
        return found
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return changes(dict(enumerate(old)), dict(enumerate(new)), varying, path)
    if isinstance(old, float) and isinstance(new, float):
        same = math.isclose(old, new, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    else:
        same = old == new
    return [] if same else [f"{path} was {old!r:.200} and is {new!r:.200}"]


def keys(value, path=""):
    """Every key at every depth, such as /cases/case/batch_size. The items of a list share one path."""
    found = set()
    if isinstance(value, dict):
        for key, item in value.items():
            found |= {f"{path}/{key}", *keys(item, f"{path}/{key}")}
    elif isinstance(value, list):
        for item in value:
            found |= keys(item, path)
    return found
