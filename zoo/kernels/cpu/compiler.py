"""From a kernel's Python to an object file.

numba infers the types and writes LLVM IR. Left to itself, it would then optimise every helper and make machine code of
it, once alone and again inside each caller. Here helpers stay unoptimised IR, and LLVM runs once, on the whole kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from zoo.kernels.cpu import processor
from zoo.kernels.cpu.frontend import define, intrinsic, lower
from zoo.kernels.garbage_collection import no_garbage_collection

_lower_helper = functools.cache(lower)


def _inlined(choose: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    def definition(*parameters: types.Type) -> Any:
        lowered = _lower_helper(choose(*parameters), parameters)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            context.add_linking_libs([lowered.library])
            return context.call_internal(builder, lowered.fndesc, signature, arguments)

        return lowered.signature, emit

    return definition


def inline(function: Callable[..., Any]) -> Any:
    """Decorates a helper of kernels, which becomes part of each kernel that calls it."""
    define(function, _inlined(lambda *parameters: function))
    return function


def inline_choice(choose: Callable[..., Callable[..., Any]]) -> Any:
    """A helper of kernels whose body is the function that `choose` gives for the types of its arguments."""
    return intrinsic(_inlined(choose))


def compile_kernel(function: Callable[..., None], parameters: Sequence[types.Type], symbol: str) -> bytes:
    """Compile `function` to an object file that exports only `symbol`, a void C function with these parameters."""
    with global_compiler_lock:
        return processor.new_machine().emit_object(optimised_module(function, parameters, symbol))


def optimised_module(function: Callable[..., None], parameters: Sequence[types.Type], symbol: str) -> llvm.ModuleRef:
    # numba's many small objects would trigger collections that also scan all of PyTorch's.
    with global_compiler_lock, no_garbage_collection():
        lowered = lower(function, tuple(parameters))
        lowered.library.add_ir_module(_c_wrapper(lowered, symbol))
        module = lowered.library.linked_module()
        machine = processor.new_machine()
        module.triple, module.data_layout = processor.TRIPLE, str(machine.target_data)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != symbol:
                value.linkage = "internal"  # So that it is dropped once it has been inlined.
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
        builder.getModulePassManager().run(module, builder)
        return module


def _c_wrapper(lowered: Any, symbol: str) -> ir.Module:
    """Wrap a lowered function in the C calling convention.

    numba's own convention reports exceptions through a status. No kernel raises one, so the wrapper traps on an error.
    """
    context = lowered.target_context
    signature = lowered.signature
    module = lowered.library.create_ir_module(symbol)
    function_type = ir.FunctionType(ir.VoidType(), [context.get_value_type(parameter) for parameter in signature.args])
    function = ir.Function(module, function_type, symbol)
    builder = ir.IRBuilder(function.append_basic_block())
    status, _ = context.call_internal_no_propagate(builder, lowered.fndesc, signature, function.args)
    with builder.if_then(status.is_error, likely=False):
        builder.call(module.declare_intrinsic("llvm.trap", fnty=ir.FunctionType(ir.VoidType(), [])), [])
    builder.ret_void()
    return module
