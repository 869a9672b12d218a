"""The versions of the plugin interface, and which plugins that were written for an older one still load."""

from tilewright.dispatch.slips import names_used_by, own_classes
from tilewright.dispatch.template import Rule, Template, title_of
from tilewright.errors import Error

INTERFACE = 2
"""The version of `tilewright.plugin`. It rises only with a change that can break a plugin."""
_OLDEST = 1
_OVERRIDDEN_IN_VERSION_1 = ("multiply", "sum_in_registers")
"""The methods of base classes whose arguments changed in version 2."""
_CALLED_IN_VERSION_1 = ("sum_in_registers", "compute_for", "schedule_for")


def version_of(module: object) -> int:
    """The version that a plugin's module declares. One that this release cannot load is an error."""
    version = getattr(module, "TILEWRIGHT_INTERFACE", None)
    if version is None:
        raise Error(f"it names no version of the plugin interface; set TILEWRIGHT_INTERFACE = {INTERFACE} in it")
    if version not in range(_OLDEST, INTERFACE + 1):
        raise Error(
            f"it wants version {version!r} of the plugin interface, and this release has version {INTERFACE}; "
            "install releases that match"
        )
    return int(version)


def require_unchanged_since(version: int, cls: type[Template] | type[Rule]) -> None:
    """Refuse a template of an older version that overrides or calls a method which has changed since."""
    if version == INTERFACE:
        return
    own = own_classes(cls)
    inherited = {name for base in cls.__mro__ if base not in own for name in vars(base)}
    defined = {name for base in own for name in vars(base)}
    overridden = defined.intersection(inherited, _OVERRIDDEN_IN_VERSION_1)
    called = (names_used_by(own) - defined).intersection(_CALLED_IN_VERSION_1)
    if changed := sorted(overridden | called):
        raise Error(
            f"it is written for version {version} of the plugin interface, and its {title_of(cls)} uses "
            f"'{changed[0]}', which changed in version {INTERFACE}; CHANGELOG.md has the upgrade step"
        )
