"""The registry of model families, and finding the user's own `module:factory`."""

import sys
from functools import reduce
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.registry import Registry, load
from fedmerit.core.runtime import require_extra
from fedmerit.core.text import Data
from fedmerit.data.schema import Schema
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.family import Factory, Family

FAMILIES = Registry[Family](
    "families",
    {
        "mlp": "fedmerit.models.network.family:MLP",
        "linear": "fedmerit.models.network.family:LINEAR",
        "glm": "fedmerit.models.glm.family:GLM",
        "cox": "fedmerit.models.cox.family:COX",
        "trees": "fedmerit.models.trees.family:TREES",
    },
)
_OWN = "fedmerit.models.network.family:OWN"
AUTO = "auto"
# For a command that does not choose among models, and for a study with times.
NETWORK, WITH_TIME = "mlp", "cox"
# Those that `auto` chooses among, the easiest to read first.
CANDIDATES = ("glm", "trees", "mlp")


def family_named(model: str) -> Family:
    """A name with a colon is that of the user's own PyTorch factory."""
    return load(_OWN) if ":" in model else FAMILIES[model]


def family_of(results: Data) -> Family:
    return family_named(results["settings"].get("model", NETWORK))


def factory_name(model: str | Factory) -> str:
    if isinstance(model, str):
        return model
    named = model if hasattr(model, "__qualname__") else type(model)
    return f"{named.__module__}:{named.__qualname__}"


def load_factory(model: str | Factory, folder: Path | None = None) -> Factory | None:
    """The factory that this machine's user named, looked for in the working folder too."""
    if isinstance(model, str) and ":" not in model:
        return None
    require_extra("torch", "A PyTorch model")
    if not isinstance(model, str):
        return model
    module, _, attribute = model.partition(":")
    if (place := str(folder or Path.cwd())) not in sys.path:
        sys.path.append(place)
    invalidate_caches()
    try:
        return reduce(getattr, attribute.split("."), import_module(module))  # type: ignore[return-value]
    except Exception as error:
        raise InputError(
            f"--model {quoted(model)} cannot be loaded: {type(error).__name__}: {error}. Give "
            "module:factory, with the module installed or in the working folder."
        ) from error


def require_own_module(stored: str) -> None:
    """A run folder may come from anyone, so by itself it can name only the user's own file."""
    top = stored.partition(":")[0].partition(".")[0]
    if ":" not in stored:
        return
    own = [Path.cwd() / f"{top}.py", Path.cwd() / top / "__init__.py"]
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    invalidate_caches()
    found = find_spec(top) if top.isidentifier() and top != "__main__" else None
    if found is None or Path(found.origin or "") not in own:
        raise InputError(
            f"This run used the model {quoted(stored)}, which is not in the working folder. "
            "If you trust that code, give it as --model."
        )


def build_model(spec: ModelSpec, schema: Schema, factory: Factory | None = None) -> Model:
    """A spec's name is never imported here: whoever runs the code supplies the factory."""
    return family_named(spec.name).build(spec, schema, factory)
