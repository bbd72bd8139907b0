"""Binds a call to the model's own signature, and reduces it to a flat list of tensors."""

import dataclasses
import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from trtcore._base.errors import InputError
from trtcore._spec.assignments import Assignments, observe
from trtcore._spec.structure import (
    Constant,
    Leaf,
    Structure,
    describe,
    leaf_paths,
    match,
    rebuild,
    require_order,
    same_value,
)

_Kind = inspect.Parameter
_VARIADIC = (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)


@dataclasses.dataclass
class CallForm:
    """The form of the call that a model was compiled for: its arguments, their structure and their baked-in values."""

    # The names that positional arguments take, in order.
    positional: list[str]
    # The name of the model's *args, if it has one.
    star: str | None
    # The structure of every argument by name, defaults included, in the order of the flat tensors.
    arguments: dict[str, Structure]
    # The arguments that a call may leave out, because the model's default is the value that was baked in.
    optional: set[str]
    # The arguments that were given when compiling: first the positional ones, then the keywords.
    given: list[str]
    positional_count: int
    # None, unless the model's result depends on the order of the items in mappings. Then it lists the keywords that go
    # into the model's **kwargs, in order.
    order: list[str] | None = None
    # The positions of the flat tensors that must be contiguous, since the model would otherwise read or write other
    # memory.
    contiguous: tuple[int, ...] = ()
    # Keywords whose defaults the signature does not show, each with a value that is the same as leaving it out.
    hidden_defaults: tuple[tuple[str, Any], ...] = ()
    # The attributes that no input may have, since the model looked for them on a tensor and took another path.
    absent: tuple[str, ...] = ()
    # Raises InputError if a function among the arguments would no longer compute what was baked in.
    check_callbacks: Callable[[], None] | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        # When all arguments are tensors, each arrangement of positions and keywords is checked only once. The commonest
        # one, all by position and in order, has a faster path still.
        self._plain_count = -1
        self._aliases = {alias: name for name, alias in self.identifiers().items() if alias != name}
        self._orders: dict[tuple[Any, ...], list[int]] = {}

    @classmethod
    def of(
        cls, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple["CallForm", list[tuple[str, Any]]]:
        """Returns the form of a call to `function`, and the call's leaves, each with its path."""
        signature = _signature(function)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(
                f"the inputs do not fit the model's signature: {error}. `inputs` holds the positional arguments, "
                "so a model that takes one list needs ([a, b],); keywords go in kwargs={...}."
            ) from None
        parameters = signature.parameters.values()
        positional = [each.name for each in parameters if each.kind <= _Kind.POSITIONAL_OR_KEYWORD]
        star = next((each.name for each in parameters if each.kind == _Kind.VAR_POSITIONAL), None)
        form = cls(positional, star, {}, set(), [], len(args))
        values = form._named(args, kwargs)
        form.given = list(values)

        leaves: list[tuple[str, Any]] = []
        declared = [each.name for each in parameters if each.name in values and each.kind not in _VARIADIC]
        for name in dict.fromkeys([*declared, *values]):
            form.arguments[name] = describe(values[name], name, leaves)
        for parameter in parameters:
            if parameter.default is not _Kind.empty:
                form._add_default(parameter.name, parameter.default)
        return form, leaves

    @classmethod
    def of_tensors(cls, names: list[str]) -> "CallForm":
        """Returns the form of a call that takes one tensor for each of these names."""
        return cls(names, None, dict.fromkeys(names, Leaf()), set(), names, len(names))

    def identifiers(self) -> dict[str, str]:
        """Returns a Python identifier for each positional argument, since an ONNX input may be named "input:0"."""
        names: dict[str, str] = {}
        for name in self.positional:
            alias = name
            if not name.isidentifier() or keyword.iskeyword(name):
                alias = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
                while keyword.iskeyword(alias) or alias in self.positional or alias in names.values():
                    alias += "_"
            names[name] = alias
        return names

    def _add_default(self, name: str, default: Any) -> None:
        tensors: list[Tensor] = []
        try:
            match(self.arguments.setdefault(name, Constant(default)), default, name, tensors)
        except InputError:
            return
        if not tensors:
            self.optional.add(name)

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        extra = len(args) - len(self.positional)
        if extra > 0 and self.star is None:
            raise InputError(
                f"the model takes at most {len(self.positional)} positional arguments "
                f"({', '.join(self.positional)}), but got {len(args)}. {self._remedy()}"
            )
        names = [*self.positional, *(f"{self.star}[{index}]" for index in range(extra))]
        values = dict(zip(names, args, strict=False))
        kwargs = {self._aliases.get(name, name): value for name, value in kwargs.items()}
        for name in values.keys() & kwargs.keys():
            raise InputError(f"argument '{name}' is given both by position and by keyword. {self._remedy()}")
        return values | dict(kwargs)

    def signature(self) -> inspect.Signature:
        """Returns the Python signature of a method that takes this call."""
        parameters, default = [_Kind("_module", _Kind.POSITIONAL_ONLY)], _Kind.empty
        for name, identifier in self.identifiers().items():
            # An argument given when compiling is required, but needs a default if it follows an optional one.
            default = self._default(name, _Kind.empty if default is _Kind.empty else None)
            parameters.append(_Kind(identifier, _Kind.POSITIONAL_OR_KEYWORD, default=default))
        parameters += [_Kind(self.star, _Kind.VAR_POSITIONAL)] if self.star else []
        keywords = [
            name for name in self.arguments if name not in (*self.positional, *self.given[: self.positional_count])
        ]
        plain = [name for name in keywords if name.isidentifier() and not keyword.iskeyword(name)]
        parameters += [_Kind(name, _Kind.KEYWORD_ONLY, default=self._default(name, _Kind.empty)) for name in plain]
        parameters += [_Kind("other_keywords", _Kind.VAR_KEYWORD)] if plain != keywords else []
        return inspect.Signature(parameters, __validate_parameters__=False)

    def _default(self, name: str, otherwise: Any) -> Any:
        return rebuild(self.arguments[name], iter(())) if name in self.optional else otherwise

    def _remedy(self) -> str:
        return f"Call it with the arguments it was compiled for: {', '.join(self.given) or 'none'}."

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Tensor]:
        """Returns a call's tensors in order. Raises InputError if anything else differs from the compiled call."""
        if not kwargs and len(args) == self._plain_count:
            for value in args:
                if not isinstance(value, Tensor):
                    break
            else:
                return self._without_attributes(args) if self.absent else args
        values = [*args, *kwargs.values()]
        layout = (len(args), *kwargs)
        order = self._orders.get(layout)
        if order is not None and all(isinstance(value, Tensor) for value in values):
            return self._without_attributes([values[index] for index in order])

        named = self._named(args, kwargs)
        if self.hidden_defaults:
            named = {name: value for name, value in named.items() if not self._is_hidden_default(name, value)}
        for name in named:
            if name not in self.arguments:
                raise InputError(f"argument '{name}' was not given when compiling. {self._remedy()}")
        tensors: list[Tensor] = []
        for name, structure in self.arguments.items():
            if name in named:
                match(structure, named[name], name, tensors, self.order is not None)
            elif name not in self.optional:
                raise InputError(f"argument '{name}' is missing. {self._remedy()}")
        if self.check_callbacks is not None:
            self.check_callbacks()
        if self.order:
            require_order("its keywords", self.order, [name for name in named if name in self.order])
        for index in self.contiguous:
            self._require_contiguous(index, tensors[index])
        is_all_tensors = len(named) == len(values) and all(isinstance(self.arguments[name], Leaf) for name in named)
        if is_all_tensors and not self.contiguous:
            self._orders[layout] = [list(named).index(name) for name in self.arguments if name in named]
            if not kwargs and self._orders[layout] == list(range(len(args))):
                self._plain_count = len(args)
        return self._without_attributes(tensors)

    def _without_attributes(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns the tensors, or raises InputError if one has an attribute that must be absent."""
        for name in self.absent:
            for tensor in tensors:
                if hasattr(tensor, name):
                    raise InputError(
                        f"the model looks for the attribute '{name}' on a tensor, which no input had when compiling. "
                        "Compile again with an example that has it."
                    )
        return tensors

    def _is_hidden_default(self, name: str, value: Any) -> bool:
        return any(name == own and same_value(default, value) for own, default in self.hidden_defaults)

    def _require_contiguous(self, index: int, tensor: Tensor) -> None:
        if not tensor.is_contiguous():
            path = [path for name, each in self.arguments.items() for path in leaf_paths(each, name)][index]
            raise InputError(
                f"what the model does depends on the memory layout of '{path}', which was contiguous when compiling "
                f"and now has the strides {tensor.stride()}. Pass it with .contiguous()."
            )

    def tighten(self, contiguous: Iterable[int] = (), absent: Iterable[str] = ()) -> None:
        """Adds to the flat tensors that must be contiguous, and to the attributes that they must not have."""
        self.absent = tuple(sorted({*self.absent, *absent}))
        if (more := tuple(sorted({*self.contiguous, *contiguous}))) != self.contiguous:
            self.contiguous = more
            self.__post_init__()

    def observe(self, function: Callable[..., Any], tensors: Iterable[Any]) -> Any:
        """Calls `function` in this form with these tensors, and returns its result.

        The result is wrapped in `Assignments` if the function assigns to its arguments.
        """
        args, kwargs = self.unflatten(tensors)
        return observe(lambda: function(*args, **kwargs), self._given_structures(), self._named(args, kwargs))

    def assign(self, assignments: Assignments, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Makes the model's assignments in the arguments of a call, and returns the model's result."""
        defaults = {name: self._default(name, None) for name in self.optional}
        return assignments.make(self._given_structures(), defaults | self._named(args, kwargs))

    def _given_structures(self) -> dict[str, Structure]:
        return {name: self.arguments[name] for name in self.given}

    def unflatten(self, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the positional and keyword arguments of the compiled call, with these tensors in them."""
        leaves = iter(tensors)
        values = {name: rebuild(structure, leaves) for name, structure in self.arguments.items()}
        count = self.positional_count
        return [values[name] for name in self.given[:count]], {name: values[name] for name in self.given[count:]}


def extra_keywords(function: Callable[..., Any], names: Iterable[str]) -> list[str]:
    """Returns the keywords among `names` that go into the function's **kwargs."""
    declared = _signature(function).parameters
    return [name for name in names if name not in declared or declared[name].kind in _VARIADIC]


def takes_keyword(function: Callable[..., Any], name: str) -> bool:
    """Says whether a function takes a keyword that may be left out, and whose default is None or not declared."""
    declared = _signature(function).parameters
    if name in declared:
        return declared[name].default is None
    return any(each.kind == _Kind.VAR_KEYWORD for each in declared.values())


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # PyTorch's built-in functions declare none
        return inspect.signature(lambda *args, **kwargs: None)
