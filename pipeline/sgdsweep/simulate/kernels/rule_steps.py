"""Compile a rule into the loop that makes one update of one run.

Every source returns its gradient as √λ ∘ (a·v + b·z + c·t), for the whitened error v and target t
and a direction z. The loop applies the rule to each coordinate, and adds up what the next gradient
needs. The general kernel calls it by its address, so a new rule compiles only this loop.

A run's state holds the error u = w − w*, the rule's states, and the observed error if it is not u.
"""

import functools
import operator
import threading
from typing import Any, NamedTuple

from numba import types

from sgdsweep import simd
from sgdsweep.jit import compile_template_to_c, scalar_function
from sgdsweep.methods.definitions import CallSignature
from sgdsweep.methods.rules import CoordinateRule
from sgdsweep.simulate.kernels.call_traces import NEXT_UPDATE, trace_call

# The arguments that a cell passes to each update, before the rule's own parameters.
CELL_ARGUMENTS = ("mix", "d", "weight_decay", "clip")

_STEP = """
def step(state, roots, origins, z, next_z, prefetched, scalars, sums, count, width, a, b, eta, k):
    {scalars} = {scalar_values}
    norm, c = 0.0, sums[2]
    if {needs_norm}:
        squares = splat(0.0)
        for i in range(0, count, LANES):
            g = get(roots, i) * ({whitened})
            squares = squares + g * g
        norm = total(squares) ** 0.5
        if norm > clip:
            a, b, c, norm = a * (clip / norm), b * (clip / norm), c * (clip / norm), clip
    if {needs_preconditioned_norm}:
        squares = splat(0.0)
        for i in range(0, count, LANES):
            g = get(roots, i){times_factor} * ({whitened})
            squares = squares + g * g
        norm = total(squares) ** 0.5
    if {takes_eta}:
        a, b, c = -eta * a, -eta * b, -eta * c
    if {is_traced} and k >= sums[NEXT_UPDATE]:
        for i in range(count):
            g = get(roots, i){times_factor} * ({whitened})
            w, decay = get(state, i) + get(origins, i), weight_decay{times_mask}
            call = ({arguments},)
            if trace_call(sums, k, call, rule(*call), i == k % count, i == count - 1):
                break
    square = dot = splat(0.0)
    for i in range(0, count, LANES):
        root, whitened = get(roots, i), {whitened}
        g, origin = root{times_factor} * whitened, get(origins, i)
        w, decay = get(state, i){plus_origin}, weight_decay{times_mask}
        {results}, = rule({arguments})
        {store_states}
        if {decays}:
            new_w = new_w - eta * decay * w
        error = new_w{minus_origin}
        put(state, i, error)
        if {has_observed}:
            at = {observed_block} * width + i
            put(state, at, mix * ({observed}) + (1 - mix) * get(state, at))
        v = root * error
        square, dot = fma(v, v, square), fma(v, get(next_z, i), dot)
        prefetch(prefetched, i)
    sums[0], sums[1] = total(square), total(dot)
"""
_TERMS = {
    "a": "a * get(roots, i) * get(state, i)",
    "b": "b * get(z, i)",
    "c": "c * get(roots, i) * get(origins, i)",
}
# The linear family is written for whole vectors. Any other rule is for one number, and the compiler
# makes vectors of that loop, which costs some 20 ns more for each update.
_ON_VECTORS = frozendict(
    LANES=simd.LANES,
    get=simd.load_widened,
    put=simd.store,
    splat=simd.splat,
    fma=simd.fma,
    total=simd.sum_lanes,
    prefetch=simd.prefetch,
)
_ON_NUMBERS = frozendict(
    LANES=1,
    get=operator.getitem,
    put=operator.setitem,
    splat=float,
    fma=scalar_function(lambda x, y, z: x * y + z, reorder=True),
    total=float,
    prefetch=scalar_function(lambda array, index: None),
    trace_call=trace_call,
    NEXT_UPDATE=NEXT_UPDATE,
)


# The linear family takes the error in place of w, so that a tiny error keeps its precision.
@scalar_function
def _apply_linear_rule(
    u: float,
    origin: float,
    g: float,
    eta: float,
    decay: float,
    p: float,
    beta: float,
    a: float,
    b: float,
) -> tuple[float, float]:
    g = g + decay * (u + origin)
    p = beta * p + g
    return u - eta * (a * g + b * p), p


@scalar_function
def _apply_plain_rule(u: float, root: float, whitened: float) -> tuple[float]:
    """Apply SGD to a gradient that includes the factor −η, which saves two multiplications."""
    return (simd.fma(root, whitened, u),)


_COEFFICIENTS = tuple((name, float, 0.0) for name in ("beta", "a", "b"))
_LINEAR = CallSignature(("w", "origin", "g", "eta", "weight_decay", "p"), _COEFFICIENTS, 2, ("p",))
_PLAIN = CallSignature(("w", "root", "whitened"), (), 1)


class RuleStep(NamedTuple):
    """The properties of a method that determine its compiled loop."""

    rule: type[CoordinateRule] | None  # None for the linear family
    is_plain: bool  # whether that is w ← w − ηg
    clips: bool
    decays: bool
    averages: bool
    masks_decay: bool = False  # whether a block of the state multiplies the weight decay
    preconditions: bool = False  # whether a block of the state multiplies the clipped gradient

    @property
    def signature(self) -> CallSignature:
        return self.rule.signature if self.rule else _PLAIN if self.is_plain else _LINEAR

    @property
    def has_observed(self) -> bool:
        return self.averages or self.signature.observe is not None

    @property
    def factor_block(self) -> int:
        """The index of the block that holds the preconditioner, if there is one."""
        return 1 + len(self.signature.state) + self.masks_decay

    @property
    def block_count(self) -> int:
        return self.factor_block + self.preconditions + self.has_observed


_compile_lock = threading.Lock()


def compile_step(step: RuleStep, direction: Any, terms: str) -> int:
    """Return the loop's address, for a source with z of type `direction` and with those `terms`."""
    with _compile_lock:
        return int(_compile_c_function(step, direction, terms).address)


@functools.cache
def _compile_c_function(step: RuleStep, direction: Any, terms: str) -> Any:
    call, rule = step.signature, step.rule
    states = {name: f"{block} * width + i" for block, name in enumerate(call.state, 1)}
    scalars = [*CELL_ARGUMENTS, *(f"parameter{index}" for index in range(len(call.parameters)))]
    expressions = {name: f"get(state, {states[name]})" for name in states}
    times_factor = f" * get(state, {step.factor_block} * width + i)" * step.preconditions
    expressions["weight_decay"] = "decay"
    if call is _PLAIN:
        expressions["root"] = f"root{times_factor}"
    arguments = [
        *(expressions.get(name, name) for name in call.inputs),
        *scalars[len(CELL_ARGUMENTS) :],
    ]
    new_states = {name: f"new{j}" for j, name in enumerate(states)}
    source = _STEP.format(
        scalars=", ".join(scalars),
        scalar_values=", ".join(f"scalars[{index}]" for index in range(len(scalars))),
        needs_norm=step.clips or ("norm" in call.inputs and not step.preconditions),
        needs_preconditioned_norm="norm" in call.inputs and step.preconditions,
        times_factor=times_factor,
        whitened=" + ".join(_TERMS[term] for term in terms),
        is_traced=rule is not None and not rule.is_built_in,
        takes_eta=call is _PLAIN,
        times_mask=f" * get(state, {1 + len(states)} * width + i)" if step.masks_decay else "",
        plus_origin=" + origin" if rule else "",
        minus_origin=" - origin" if rule else "",
        results=", ".join(["new_w", *new_states.values()]),
        store_states="; ".join(
            f"put(state, {states[name]}, {new_states[name]})" for name in states
        ),
        arguments=", ".join(arguments),
        decays=step.decays and "weight_decay" not in call.inputs,
        has_observed=step.has_observed,
        observed_block=step.block_count - 1,
        observed=f"{new_states[call.observe]} - origin" if call.observe else "error",
    )
    doubles, directions = types.CPointer(types.float64), types.CPointer(direction)
    pointers = doubles, doubles, doubles, directions, directions, directions, doubles, doubles
    signature = types.void(*pointers, types.int64, types.int64, *[types.float64] * 4)
    if rule is None:
        function = _apply_plain_rule if step.is_plain else _apply_linear_rule
        return compile_template_to_c(source, signature, "linear", rule=function, **_ON_VECTORS)
    cache_key = rule.code.key if rule.is_built_in else None
    function = rule.code.get_dispatcher(call.result_count)
    return compile_template_to_c(source, signature, cache_key, rule=function, **_ON_NUMBERS)
