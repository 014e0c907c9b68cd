"""From Python to unoptimised LLVM IR, with only the part of numba that kernels need.

A kernel is loops and branches over pointers, numbers and tuples. It needs none of numba's arrays, containers, closures
or reference counting, and loading and searching those would be a large share of the time that compiling takes.
All of zoo's use of numba's private classes is in this file.
"""

import copy
import functools
import importlib
import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import compiler, cpu, imputils, typed_passes, typing, untyped_passes
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler_machinery import PassManager
from numba.core.typing import templates

Types = tuple[types.Type, ...]
# Takes the types of a call's arguments. Returns None to decline, or else the call's signature, to which the arguments
# are converted, and a function of (context, builder, signature, arguments) that writes the call's IR.
Definition = Callable[..., Any]

_declarations = templates.Registry()
_implementations = imputils.Registry("zoo")


def define(function: Any, definition: Definition, *matching: Any, literal: bool = False) -> None:
    """Register `definition` as the typing and the lowering of calls to `function` in kernels.

    If `function` has other overloads, as an operator does, `matching` gives this one's argument types or type classes.
    With `literal`, the type of a constant argument has its value as `literal_value`.
    """

    class Template(templates.AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, arguments: Types, keywords: Any) -> Any:
            found = definition(*(arguments if literal else map(types.unliteral, arguments)))
            return found and found[0]

    @_implementations.lower(function, *matching or [types.VarArg(types.Any)])
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = definition(*signature.args)[1](context, builder, signature, arguments)
        return context.get_dummy_value() if result is None else result

    _declarations.register_global(function, types.Function(Template))


def intrinsic(definition: Definition) -> Any:
    """Decorates a `Definition` so that kernels can call it directly, like `numba.extending.intrinsic`."""
    define(definition, definition)
    return definition


def _min_or_max(prefers: Callable[[Any, Any], bool]) -> Any:
    """An intrinsic for `min` if `prefers` is `<`, or for `max` if it is `>`."""

    @intrinsic
    def choose(*operands: types.Type) -> Any:
        common_type = _target_context().typing_context.unify_types(*operands)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            compare = context.get_function(prefers, types.boolean(common_type, common_type))
            chosen = arguments[0]
            for other in arguments[1:]:
                chosen = builder.select(compare(builder, (other, chosen)), other, chosen)
            return chosen

        return common_type(*[common_type] * len(operands)), emit

    return choose


@intrinsic
def _to_integer(value: types.Type) -> Any:
    """`int`. It emits nothing, because numba converts the argument to the signature's int64."""
    return types.int64(types.int64), lambda context, builder, signature, arguments: arguments[0]


# numba implements these builtins in Python, and would run its full compiler pipeline for each of them.
_BUILTINS = {id(min): _min_or_max(operator.lt), id(max): _min_or_max(operator.gt), id(int): _to_integer}

# Kernels use no attributes or methods, and registering numba's templates for them would load all of its overloads.
_WITHOUT_ATTRIBUTES = copy.copy(templates.builtin_registry)
_WITHOUT_ATTRIBUTES.attributes = []


class _TypingContext(typing.BaseContext):
    def __init__(self) -> None:
        super().__init__()
        self._signatures: dict[Any, Any] = {}

    def load_additional_registries(self) -> None:
        self.install_registry(importlib.import_module("numba.core.typing.mathdecl").registry)
        self.install_registry(_declarations)

    def install_registry(self, registry: Any) -> None:
        super().install_registry(_WITHOUT_ATTRIBUTES if registry is templates.builtin_registry else registry)

    def resolve_value_type(self, value: Any) -> Any:
        return super().resolve_value_type(_BUILTINS.get(id(value), value))

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """Cached, because type inference resolves every operator and call again in each of its rounds."""
        key = function, tuple(arguments), tuple(dict(keywords).items())
        if self._signatures.get(key) is None:
            self._signatures[key] = super().resolve_function_type(function, arguments, keywords)
        return self._signatures[key]


class _TargetContext(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        for name in ("builtins", "iterators", "numbers", "rangeobj", "tupleobj"):
            importlib.import_module(f"numba.cpython.{name}")
        self.install_registry(importlib.import_module("numba.cpython.mathimpl").registry)
        self.install_registry(_implementations)

    def post_lowering(self, module: Any, library: Any) -> None:
        """Do nothing. numba would link its reference-counting runtime here, which kernels do not use."""


@functools.cache
def _target_context() -> _TargetContext:
    return _TargetContext(_TypingContext())


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("zoo")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.IRLegalization,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(step)
        passes.finalize()
        return [passes]


class UnoptimisedLibrary(CPUCodeLibrary):
    """A code library that links a function's IR with that of its helpers, and neither optimises nor emits code."""

    def linked_module(self) -> Any:
        self.finalize()
        return self._final_module

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def lower(function: Callable[..., Any], parameters: Types) -> Any:
    """Lower `function` for these types. Returns numba's `CompileResult`, whose `library` is an `UnoptimisedLibrary`."""
    flags = compiler.Flags()
    target = _target_context()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model = "numpy"  # A division by zero is not checked for.
    library = UnoptimisedLibrary(target.codegen(), function.__qualname__)
    return compiler.compile_extra(
        target.typing_context, target, function, parameters, None, flags, {}, library, _Pipeline
    )
