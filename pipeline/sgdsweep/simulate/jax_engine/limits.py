"""What the JAX engine cannot run. Users' functions are traced here, before anything is written."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdsweep.methods.cell import Cell, Method
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.jax_adapters.functions import find_trace_error
from sgdsweep.methods.jax_adapters.models import translate_loss
from sgdsweep.methods.jax_adapters.optimizers import create_kernel_optimizer
from sgdsweep.methods.losses import Loss
from sgdsweep.methods.models import Model
from sgdsweep.methods.optimizers import Optimizer
from sgdsweep.problem.embeddings import Equivalent
from sgdsweep.simulate.jax_engine.cost import count_draws
from sgdsweep_jax.driver import MAX_UPDATE_COUNT
from sgdsweep_jax.interfaces import UpdateInputs
from sgdsweep_jax.optimizers import OptaxOptimizer, UpdateContext
from sgdsweep_jax.problem import Parameters

MAX_WEIGHT_COUNT = 10**8  # d·K
MAX_DRAW_COUNT = 2 * 10**8  # random numbers in one update
MAX_STAGE_COUNT = 64  # batch sizes in one ramp, each of which compiles a program


def iter_unsupported_reasons(config: TrialConfig, cell: Cell) -> Iterator[str]:
    """Yield each reason why the engine cannot run `cell`."""
    (d, width, teacher_width), optimizer = config.weight_shape, cell.method.optimizer
    batch_sizes = [size for _, _, size in cell.get_batch_segments(config.batch)]
    if isinstance(config.embedding, Equivalent):
        yield f"embedding {config.embedding.label!r} has no coordinates"
    if config.process != "sgd" and not (config.model.is_vector and config.loss.is_squared):
        yield f'model {config.model.label!r} has no process but sgd; set processes = ["sgd"]'
    for name in {"distance", "overlap", "singular_values"} & {*config.observables}:
        if width != teacher_width:
            yield f"the observable {name} compares W with W*, so it needs teacher_width = width"
    has_teacher = not config.signal.sets_sigma or (
        config.loss.is_squared and not config.model.has_classes
    )
    for name, observable in config.observable_definitions.items():
        if observable.function and "w_star" in observable.function.inputs and not has_teacher:
            yield f"the observable {name!r} takes w_star, and a table has none for this loss"
    if d * max(width, teacher_width) > MAX_WEIGHT_COUNT:
        yield f"the weights have over {MAX_WEIGHT_COUNT:.0e} entries; lower d"
    if cell.horizon > MAX_UPDATE_COUNT:
        yield f"a trial has at most {MAX_UPDATE_COUNT:,} updates; lower time.stop"
    if len(batch_sizes) > MAX_STAGE_COUNT:
        yield f"batch_schedule has {len(batch_sizes):,} stages, over {MAX_STAGE_COUNT}; shorten it"
    if count_draws(config, max(batch_sizes)) > MAX_DRAW_COUNT:
        yield f"an update would draw over {MAX_DRAW_COUNT:.0e} numbers; lower the batch size"
    if not optimizer.is_linear:
        shape = (d,) if config.model.is_vector else (d, width)
        trace = _trace_optimizer(optimizer, config.model, shape)
        name = f"optimizer {optimizer.label!r}"
        if trace.fault:
            yield f"{name} fails on {trace.description}: {trace.fault}"
        if cell.method.weight_decay and trace.is_optax and trace.observes_state:
            yield (
                f"{name} is observed at a point that the grid's weight_decay does not reach; give "
                "the Optax function its own keyword, such as weight_decay"
            )
        if trace.is_optax and not trace.reads_step_size and not cell.schedule.is_constant:
            yield f"{name} reads only its first learning rate, so it cannot follow a schedule"
    if not config.loss.is_squared and (fault := _trace_loss(config.loss)):
        yield f"loss {config.loss.label!r} fails on arrays: {fault}"


@dataclasses.dataclass
class _OptimizerTrace:
    """What tracing one update has shown."""

    description: str  # of the trained arrays
    is_optax: bool
    fault: str | None = None
    observes_state: bool = False
    reads_step_size: bool = True


@functools.lru_cache(maxsize=1024)
def _trace_optimizer(optimizer: Optimizer, model: Model, shape: tuple[int, ...]) -> _OptimizerTrace:
    kernel, weights = create_kernel_optimizer(Method(optimizer)), jax.ShapeDtypeStruct(shape, "f8")
    extra, _ = model.draw_extra(np.random.RandomState(0))
    description = f"weights of shape {shape}" + " and their trained readout" * (extra is not None)
    trace = _OptimizerTrace(description, isinstance(kernel, OptaxOptimizer))

    def check_update(parameters: Any, number: jax.Array, kernel: Any) -> None:
        state = kernel.initialize(parameters)

        def update(step_size: jax.Array) -> Any:
            inputs, eigenvalues = UpdateInputs(number, step_size, number), jnp.ones(shape[0])
            context = UpdateContext(inputs, None, number, eigenvalues, lambda: number)
            return kernel.update(parameters, parameters, state, context)

        program = jax.make_jaxpr(update)(number).jaxpr
        operands = (operand for equation in program.eqns for operand in equation.invars)
        trace.reads_step_size = any(operand is program.invars[0] for operand in operands)
        point = kernel.get_observed_point(parameters, state)
        trace.observes_state = point is not parameters
        if (shapes := jax.tree.map(jnp.shape, point)) != jax.tree.map(jnp.shape, parameters):
            raise ValueError(f"observe returns the shape {shapes}")

    parameters = weights if extra is None else Parameters(weights, extra)
    trace.fault = find_trace_error(check_update, parameters, 0.0, kernel)
    return trace


@functools.lru_cache(maxsize=256)
def _trace_loss(loss: Loss) -> str | None:
    def evaluate(fields: jax.Array) -> Any:
        compute_loss, compute_labels = translate_loss(loss)
        return compute_loss(fields, compute_labels(fields, fields))

    return find_trace_error(evaluate, jax.ShapeDtypeStruct((2, 1), "f8"))
