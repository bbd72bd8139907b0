"""Opens the pickles of release 0.1, which name classes by the modules that held them in that release."""

import sys
import types

from trtcore._runtime.encoding import values
from trtcore._spec import call, report, structure

_CLASSES = {
    "trtcore._call": (call, ["CallForm"]),
    "trtcore._structure": (structure, ["Leaf", "Constant", "Container"]),
    "trtcore._report": (report, ["EngineInfo", "Fallback", "Pin", "Operation", "Repair", "LayerTime", "Alternative"]),
    "trtcore._files.values": (values, ["_Unavailable"]),
}


def register_old_names() -> None:
    """Registers modules under the old names that hold just those classes, since `pickle` imports a class's module."""
    for name, (home, classes) in _CLASSES.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update({each: getattr(home, each) for each in classes})
