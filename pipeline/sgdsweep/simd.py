"""A vector type for Numba, with the few operations that the kernels need.

LLVM lowers these to whatever the processor has. The auto-vectoriser is no substitute: it uses
half the width, cannot keep a generator's state in registers, and orders sums as it likes.
Operators work lane by lane, and a scalar operand is spread over the lanes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from sgdsweep.numba_internals import cgutils

LANES = 8  # float64 values in a vector
WIDE = 2 * LANES  # and in a wide one, whose parts hide each other's latency
# These exist only inside compiled code.
Vec = Any
Pointer = Any


def round_up_to_lanes(count: int) -> int:
    """Return the least multiple of `LANES` that is at least `count`."""
    return -(-count // LANES) * LANES


def allocate_aligned(*shape: int) -> Any:
    """Return float64 zeros that start on a cache line, as a load across two lines is slow."""
    size = math.prod(shape)
    raw = np.zeros(size + LANES)
    skip = -raw.__array_interface__["data"][0] % 64 // 8
    return raw[skip : skip + size].reshape(shape)


def allocate_aligned_float32(rows: int, columns: int) -> Any:
    """Like `allocate_aligned`, in float32. `columns` has to be even."""
    return allocate_aligned(rows, columns // 2).view(np.float32)


def pad_to_lanes(values: Any) -> Any:
    """Return an aligned copy whose last axis is padded with zeros to a multiple of `LANES`."""
    lanes = allocate_aligned(*values.shape[:-1], round_up_to_lanes(values.shape[-1]))
    lanes[..., : values.shape[-1]] = values
    return lanes


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, bits: int = 64 * LANES) -> None:
        self.dtype, self.bits, self.lanes = dtype, bits, bits // dtype.bitwidth
        super().__init__(f"Vector({dtype} x {self.lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _shuffle_lanes(builder: Any, value: Any, lanes: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes)
    return builder.shuffle_vector(value, value, mask)


def _broadcast_arguments(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Return the arguments as vectors of the result's type."""
    vector, spread = signature.return_type, []
    for kind, value in zip(signature.args, args, strict=True):
        if not isinstance(kind, Vector):
            empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
            scalar = context.cast(builder, value, kind, vector.dtype)
            first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
            value = _shuffle_lanes(builder, first, [0] * vector.lanes)
        spread.append(value)
    return spread


def _call_llvm(builder: Any, name: str, *args: Any) -> Any:
    kind = args[0].type
    suffix = f"v{kind.count}{kind.element.intrinsic_name}"
    signature = ir.FunctionType(kind, [kind] * len(args))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, args)


def _find_vector_type(*kinds: Any) -> Vector | None:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _register_operator(function: Any, on_floats: str, on_integers: str) -> None:
    type_callable(function)(lambda context: lambda left, right: _find_vector_type(left, right))

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_float = isinstance(signature.return_type.dtype, types.Float)
        instruction = getattr(builder, on_floats if is_float else on_integers)
        return instruction(*_broadcast_arguments(context, builder, signature, args))

    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *operands)(lower)


_register_operator(operator.add, "fadd", "add")
_register_operator(operator.sub, "fsub", "sub")
_register_operator(operator.mul, "fmul", "mul")
_register_operator(operator.truediv, "fdiv", "")
_register_operator(operator.xor, "", "xor")
_register_operator(operator.and_, "", "and_")
_register_operator(operator.or_, "", "or_")
_register_operator(operator.lshift, "", "shl")
_register_operator(operator.rshift, "", "lshr")


def _intrinsic(define: Callable[..., Any]) -> Callable[..., Vec]:
    return intrinsic(define)  # type: ignore[no-any-return]


def _get_data_pointer(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """Return the pointer to an array's data, and any other value unchanged."""
    is_array = isinstance(kind, types.Array)
    return context.make_array(kind)(context, builder, value).data if is_array else value


def _get_element_pointer(context: Any, builder: Any, signature: Any, args: Any, vector: Any) -> Any:
    """Return `&args[0][args[1]]`, as a pointer to the LLVM type `vector`."""
    start = _get_data_pointer(context, builder, signature.args[0], args[0])
    return builder.bitcast(builder.gep(start, [args[1]]), vector.as_pointer())


def _load_vector(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector = context.get_value_type(signature.return_type)
    return builder.load(
        _get_element_pointer(context, builder, signature, args, vector), align=8, typ=vector
    )


@_intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Return the vector at a flat `index` of a contiguous array. Bounds are not checked."""
    return Vector(array.dtype)(array, types.intp), _load_vector


@_intrinsic
def load_wide(typing: Any, array: Any, index: Any) -> Any:
    return Vector(array.dtype, 64 * WIDE)(array, types.intp), _load_vector


def _to_float64(builder: Any, value: Any) -> Any:
    wide = ir.VectorType(ir.DoubleType(), value.type.count)
    return value if value.type == wide else builder.fpext(value, wide)


@_intrinsic
def load_widened(typing: Any, array: Any, index: Any) -> Any:
    """Return `LANES` values from `index` as float64. The array may be float32."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.VectorType(context.get_value_type(array.dtype), LANES)
        address = _get_element_pointer(context, builder, signature, args, stored)
        return _to_float64(builder, builder.load(address, align=4, typ=stored))

    return Vector(types.float64)(array, types.intp), lower


@_intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector at a flat `index`. A float32 vector is widened for a float64 array."""
    widens = (value.dtype, array.dtype) == (types.float32, types.float64)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _to_float64(builder, args[2]) if widens else args[2]
        builder.store(
            vector, _get_element_pointer(context, builder, signature, args, vector.type), align=4
        )

    stored = value if widens else Vector(array.dtype, value.bits)
    return types.void(array, types.intp, stored), lower


@_intrinsic
def to_float32(typing: Any, x: Any) -> Any:
    """Round each lane to float32."""
    result = Vector(types.float32, x.bits // 2)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fptrunc(args[0], context.get_value_type(result))

    return result(x), lower


@_intrinsic
def get_pointer(typing: Any, array: Any) -> Any:
    """Return the pointer to a contiguous array's data, since a helper cannot return an array."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _get_data_pointer(context, builder, array, args[0])

    return types.CPointer(array.dtype)(array), lower


@_intrinsic
def call_address(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address. An array among the `arguments` is passed as a pointer."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = [
            _get_data_pointer(context, builder, kind, value)
            for kind, value in zip(arguments, cgutils.unpack_tuple(builder, args[1]), strict=True)
        ]
        function = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.void(address, arguments), lower


@_intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start fetching the cache line at a flat index, for a later read."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, word = (
            _get_element_pointer(context, builder, signature, args, ir.IntType(8)),
            ir.IntType(32),
        )
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_longest, of_data = word(0), word(3), word(1)
        builder.call(function, [address, for_reading, keep_longest, of_data])

    return types.void(array, types.intp), lower


@_intrinsic
def splat(typing: Any, value: Any) -> Any:
    return Vector(types.float64)(value), lambda *call: _broadcast_arguments(*call)[0]


@_intrinsic
def splat_wide(typing: Any, value: Any) -> Any:
    return Vector(types.float64, 64 * WIDE)(value), lambda *call: _broadcast_arguments(*call)[0]


@_intrinsic
def fma(typing: Any, x: Any, y: Any, z: Any) -> Any:
    """Return x·y + z. It is explicit, so that two copies of a loop cannot round differently."""
    vector: Any = _find_vector_type(x, y, z)
    return vector(x, y, z), lambda *call: _call_llvm(
        call[1], "fmuladd", *_broadcast_arguments(*call)
    )


@_intrinsic
def sqrt(typing: Any, x: Any) -> Any:
    return x(x), lambda context, builder, signature, args: _call_llvm(builder, "sqrt", *args)


@_intrinsic
def compute_abs(typing: Any, x: Any) -> Any:
    return x(x), lambda context, builder, signature, args: _call_llvm(builder, "fabs", *args)


@_intrinsic
def evaluate_polynomial(typing: Any, x: Any, coefficients: Any) -> Any:
    """Apply Horner's rule to a tuple of `coefficients`, with the highest power first."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalars = cgutils.unpack_tuple(builder, args[1])
        value, *rest = _broadcast_arguments(context, builder, x(*coefficients), scalars)
        for coefficient in rest:
            value = _call_llvm(builder, "fmuladd", value, args[0], coefficient)
        return value

    return x(x, coefficients), lower


@_intrinsic
def select_positive(typing: Any, test: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where `test` > 0, and `otherwise` in the others."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        test, then, otherwise = _broadcast_arguments(context, builder, signature, args)
        positive = builder.fcmp_ordered(">", test, ir.Constant(test.type, None))
        return builder.select(positive, then, otherwise)

    return test(test, then, otherwise), lower


@_intrinsic
def are_all_positive(typing: Any, x: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        positive = builder.fcmp_ordered(">", args[0], ir.Constant(args[0].type, None))
        mask = ir.IntType(x.lanes)
        return builder.icmp_unsigned("==", builder.bitcast(positive, mask), mask(-1))

    return types.boolean(x), lower


def _split_halves(builder: Any, value: Any) -> list[Any]:
    lanes = list(range(value.type.count))
    middle = len(lanes) // 2
    return [_shuffle_lanes(builder, value, half) for half in (lanes[:middle], lanes[middle:])]


@_intrinsic
def sum_lanes(typing: Any, x: Any) -> Any:
    """Return the sum of the lanes, added in a fixed order."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        while value.type.count > 1:
            value = builder.fadd(*_split_halves(builder, value))
        return builder.extract_element(value, ir.IntType(32)(0))

    return x.dtype(x), lower


def _define_conversion(instruction: str, dtype: Any) -> Callable[..., Vec]:
    def convert(typing: Any, x: Any) -> Any:
        result = Vector(dtype, x.bits)

        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(args[0], context.get_value_type(result))

        return result(x), lower

    return _intrinsic(convert)


as_uint32 = _define_conversion("bitcast", types.uint32)
as_uint64 = _define_conversion("bitcast", types.uint64)
as_float32 = _define_conversion("bitcast", types.float32)
as_float64 = _define_conversion("bitcast", types.float64)
signed_to_float32 = _define_conversion("sitofp", types.float32)
