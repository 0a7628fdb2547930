"""All that is known of the kits, policies and plans of earlier releases.

Only FLARE's settings are rewritten. The rest is translated as it is read, since it is signed or hashed.
"""

from typing import Any

from fedmerit.core.errors import InputError

# A policy without a `models` line was written when there were no others, and agreed to no others.
FIRST_MODELS = ("mlp", "linear")
_MOVED_CLASSES = {
    "fedmerit.engines.flare.components.Relay": "fedmerit.deploy.flare.components.Relay",
    "fedmerit.engines.flare.components.Desk": "fedmerit.deploy.flare.components.SiteExecutor",
}


def update_resources(resources: dict[str, Any]) -> None:
    """FLARE runs only the classes that a kit's resources.json allows, by their paths."""
    allowed = resources.get("class_allow_list", ())
    resources["class_allow_list"] = [_MOVED_CLASSES.get(path, path) for path in allowed]


def identity(stored: Any) -> Any:
    """The first kits had no list of members, and hold their contacts themselves.

    Their authority's key was deleted, so they cannot be given a list.
    """
    if not (isinstance(stored, dict) and isinstance(stored.get("sites"), dict)):
        return stored
    contacts = dict(stored)
    role = contacts.pop("role", None)
    name = next(iter(stored["sites"]), None) if role == "site" else role
    return {"role": role, "name": name, "contacts": contacts}


def no_list(kit: str) -> InputError:
    return InputError(
        f"The kit {kit} predates lists of members. Provision again to have one, and at a site name "
        "this kit with `fedmerit site --replaces`."
    )


def plan(stored: Any) -> Any:
    """Payment terms once had a `revision`. Any but the first was signed, and so is kept beside them."""
    terms = stored.get("payment") if isinstance(stored, dict) else None
    if not (isinstance(terms, dict) and "revision" in terms):
        return stored
    terms = dict(terms)
    revision = terms.pop("revision")
    return stored | {"payment": terms, "signed_revision": None if revision == 1 else revision}


def plan_as_signed(fields: dict[str, Any]) -> dict[str, Any]:
    if "payment" in fields and "signed_revision" in fields:
        fields["payment"]["revision"] = fields.pop("signed_revision")
    return fields
