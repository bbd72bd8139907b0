"""Marks the objects that trtcore puts into a model, so that they are not taken for its state."""

import operator
from typing import Any


class Opaque:
    """A base class for trtcore's own objects, whose attributes are no part of the model's state."""


class Interposed(Opaque):
    """A base class for what trtcore sets in place of a module's method. Snapshots and copies do not see it."""

    # The method's name, and the method that the module would otherwise have.
    name: str
    __wrapped__: Any
    # Whether that method was an attribute of the module's own, rather than of its class.
    replaces_attribute: bool

    def withdraw(self, attributes: dict[str, Any]) -> None:
        """Gives a module's attributes their own method back, unless other code has wrapped this one since."""
        if attributes.get(self.name) is not self:
            return
        if self.replaces_attribute:
            attributes[self.name] = self.__wrapped__
        else:
            del attributes[self.name]

    def __reduce__(self) -> Any:
        """Makes a copy or a pickle of the module hold the original method, and nothing of trtcore's."""
        return operator.getitem, ((self.__wrapped__,), 0)


def is_added(name: Any, value: Any) -> bool:
    """Returns whether an attribute is one that its module would not have without trtcore."""
    return issubclass(type(value), Interposed) and name == value.name and not value.replaces_attribute
