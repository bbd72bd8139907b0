"""Stops a Hugging Face library from saving a pipeline that silently lacks its compiled module."""

import sys
from typing import Any, NoReturn

from trtcore._base.errors import UnsupportedError

_REFUSAL = (
    "save_pretrained cannot write a compiled module, which lacks the model's class. Put the original model back "
    "for that call, and keep the compiled one with trtcore.save(module, path)."
)


class NotPretrained:
    """A base of compiled modules that makes `save_pretrained` raise, on the module or on a pipeline that holds it."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(_REFUSAL)

    push_to_hub = save_pretrained

    def __format__(self, spec: str) -> str:
        # diffusers calls no method of a class that it does not know. It formats the component for its log, and then
        # writes a pipeline that lacks it.
        caller = sys._getframe(1)
        library = caller.f_globals.get("__name__", "").partition(".")[0]
        if caller.f_code.co_name == "save_pretrained" and library == "diffusers":
            raise UnsupportedError(_REFUSAL)
        return super().__format__(spec)
