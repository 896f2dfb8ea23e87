"""Imports a user's own model class. The name must come from the user, never from stored files."""

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.own_models import import_own_module
from xdeepfm.model.network import Network


def import_class(name: str) -> type[Network]:
    """Returns the subclass of `Network` that `package.module:Class` names."""
    module, class_name = import_own_module(name)
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Network) and value is not Network
    }
    if class_name not in classes:
        raise UserError(
            f"model.name: {module.__name__} has no subclass of xdeepfm.model.Network called "
            f"{class_name!r}. {nearest(class_name, classes) if classes else ''}".rstrip()
        )
    return classes[class_name]
