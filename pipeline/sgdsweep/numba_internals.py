"""Everything that depends on Numba's internals. pyproject.toml bounds its version for that."""

import contextlib
import gc
import math
import operator
import pickle
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from numba.core import cgutils as cgutils  # for the intrinsics of simd.py
from numba.core import codegen, compiler, compiler_machinery, event, ir, ir_utils, untyped_passes

from sgdsweep.locks import locked

# Kernels never allocate, so they need no reference counts, which slow the compiler and the loops.
NO_REFERENCE_COUNTS = {"_nrt": False}
# These omit the entry points from Python and from C, which take time to compile.
NO_C_WRAPPER = {"no_cfunc_wrapper": True}
NO_WRAPPERS = NO_C_WRAPPER | {"no_cpython_wrapper": True}
_MAX_PASS_GAP_SECONDS = 0.5  # between two passes of one compilation
_POWERS = (operator.pow, operator.ipow)


class _CalleeLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The LLVM module of a function that only compiled code calls. It gets no machine code.

    Numba would optimize it and emit its machine code, and do both again in each of its callers.
    """

    # Without machine code there is no environment variable to set, and nopython code reads none.
    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The LLVM module of a kernel and all its callees.

    Numba would run a further pipeline first, to prune reference counts, which kernels do not have.
    """

    def _optimize_final_module(self) -> None:
        manager, builder = self._codegen._module_pass_manager()
        manager.run(self._final_module, builder)


class CalleeCompiler(compiler.Compiler):  # type: ignore[misc]
    """Numba's pipeline for a function that only compiled code calls."""

    library_class: Any = _CalleeLibrary

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = self.library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().define_pipelines()


class KernelCompiler(CalleeCompiler):
    """Numba's pipeline for a function that Python calls."""

    library_class = _KernelLibrary


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _FloatPowers(compiler_machinery.FunctionPass):  # type: ignore[misc]
    """Rewrite `x ** y` and `pow(x, y)` as `(1.0 * x) ** y`.

    In Numba an integer to a negative integer power is 0, and a large power wraps around.
    """

    _name = "sgdsweep_float_powers"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for statement in list(block.find_insts(ir.Assign)):
                value = statement.value
                operation = value.op if isinstance(value, ir.Expr) else None
                if operation in ("binop", "inplace_binop") and value.fn in _POWERS:
                    value.lhs = _insert_float_cast(block, statement, value.lhs)
                elif operation == "call" and len(value.args) == 2 and _is_pow(state, value.func):
                    base, exponent = value.args
                    value.args = [_insert_float_cast(block, statement, base), exponent]
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return True


def _is_pow(state: Any, callee: Any) -> bool:
    definition = ir_utils.guard(ir_utils.get_definition, state.func_ir, callee)
    return isinstance(definition, ir.Global) and definition.value is pow


def _insert_float_cast(block: Any, statement: Any, variable: Any) -> Any:
    """Insert `1.0 * variable` before `statement`, and return the variable that holds it."""
    location = statement.loc
    one, product = (block.scope.make_temp(location) for _ in range(2))
    index = block.body.index(statement)
    block.body[index:index] = [
        ir.Assign(ir.Const(1.0, location), one, location),
        ir.Assign(ir.Expr.binop(operator.mul, one, variable, location), product, location),
    ]
    return product


class PythonPowersCompiler(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's nopython pipeline, with powers of integers as Python computes them."""

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.add_pass_after(_FloatPowers, untyped_passes.InlineClosureLikes)
        pipeline.finalize()
        return [pipeline]


class DiskCache:
    """Numba's disk cache of one dispatcher, made safe for several processes to share.

    Raises:
        RuntimeError: No cache directory is writable.
    """

    def __init__(self, dispatcher: Any) -> None:
        dispatcher.enable_caching()
        function, self._directory = dispatcher.py_func, Path(dispatcher.stats.cache_path)
        self._name = f"{Path(function.__code__.co_filename).stem}.{function.__qualname__}"
        # Numba calls this method for each new signature.
        self._compile, dispatcher.compile = dispatcher.compile, self._compile_under_lock

    def is_empty(self) -> bool:
        return not any(self._directory.glob(f"{self._name}*.nbc"))

    def _compile_under_lock(self, signature: Any) -> Any:
        """One process fills a cold cache. The others wait, and then load from it."""
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # collections take a tenth of the compiler's time, and free little
                gc.disable()
                stack.callback(gc.enable)
            with contextlib.suppress(OSError):  # the lock only saves work and avoids rare clashes
                stack.enter_context(locked(self._directory / f"{self._name}.lock", wait=True))
            try:
                return self._compile(signature)
            except OSError:  # the disk is full, but Numba has kept the result in memory
                return self._compile(signature)
            except EOFError, pickle.UnpicklingError:  # a cache file is truncated
                for file in self._directory.glob(f"{self._name}*.nb[ci]"):
                    file.unlink(missing_ok=True)
                return self._compile(signature)


class _CompilerListener(event.Listener):  # type: ignore[misc]
    """Tracks compilation in this process. Loading from the cache runs no compiler pass."""

    def __init__(self) -> None:
        self.seconds, self._depth, self._last_event_time = 0.0, 0, -math.inf

    def on_start(self, _: event.Event) -> None:
        self._update_depth(1)

    def on_end(self, _: event.Event) -> None:
        self._update_depth(-1)

    def _update_depth(self, change: int) -> None:
        now = time.monotonic()
        if self.is_running:
            self.seconds += now - self._last_event_time
        self._depth, self._last_event_time = self._depth + change, now

    @property
    def is_running(self) -> bool:
        return self._depth > 0 or time.monotonic() - self._last_event_time < _MAX_PASS_GAP_SECONDS


COMPILER = _CompilerListener()  # lets a first run say why it waits
event.register("numba:run_pass", COMPILER)
