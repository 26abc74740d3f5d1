"""A matrix product on each device, to find a slow chip."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from xrt.config import values
from xrt.stages.group import Group, GroupSize
from xrt.stages.kernel import Kernel, auto_launches
from xrt.stages.kind import Footprint, Load, Sampling, StageKind, param
from xrt.stages.loop import Operation
from xrt.stages.models.weights import precision_for
from xrt.stages.patterns import EXACT_UP_TO, Keys, Pattern, mix, whole_numbers
from xrt.stages.repeating import parse_repeats

_OUT_DTYPES = ("bfloat16", "float16", "float32")
_DTYPES = (*_OUT_DTYPES, "float8_e4m3fn")
_RANK = 3
_BOUND = 4
# Every sum of this many products is exact in float32.
_LONGEST = EXACT_UP_TO["float32"] // _BOUND**2
_TPU_FLOPS_A_SAMPLE, _CPU_FLOPS_A_SAMPLE = 2e13, 1e9
_TPU_LENGTH, _CPU_LENGTH = 4096, 512
_length = values.optional(values.integer(1), "auto")


@dataclass(frozen=True)
class Matmul(Sampling):
    m: int | None = param(4096, _length, "rows of the result; auto: 4096 on a TPU, 512 on a CPU")
    k: int | None = param(4096, _length, "length of the sums")
    n: int | None = param(4096, _length, "columns of the result")
    dtype: str = param("bfloat16", values.dtype(_DTYPES), f"of the operands: {', '.join(_DTYPES)}")
    out_dtype: str | None = param(
        None, values.optional(values.dtype(_OUT_DTYPES)), "that the sums are rounded to; none: float32"
    )
    repeats: int | None = param("auto", parse_repeats, "launches in each sample")


def settle(params: Matmul) -> Matmul:
    if params.k and params.k > _LONGEST:
        raise ValueError(f"k is {params.k}, but results can be checked exactly only up to {_LONGEST}")
    return replace(params, out_dtype=None) if params.out_dtype == "float32" else params


def _lengths(params: Matmul, is_tpu: bool) -> tuple[int, int, int]:
    auto = _TPU_LENGTH if is_tpu else _CPU_LENGTH
    return params.m or auto, params.k or auto, params.n or auto


@dataclass(frozen=True)
class _Term:
    """The operands are sums of a few outer products, so their product can be known without a matmul."""

    rows: jax.Array
    left: jax.Array
    right: jax.Array
    columns: jax.Array


def _terms(m: int, k: int, n: int, keys: Keys) -> list[_Term]:
    """Each position along k belongs to one term, with a sign on either side."""

    def numbers(length: int, stream: int, bound: int) -> jax.Array:
        return whole_numbers((length,), mix(keys.salt, stream), bound)

    owner = lax.iota(jnp.int32, k) % _RANK
    left, right = (2 * numbers(k, stream, 1) + 1 for stream in (0, 1))
    return [
        _Term(
            numbers(m, 2 + at, _BOUND),
            jnp.where(owner == at, left, 0),
            jnp.where(owner == at, right, 0),
            numbers(n, 2 + _RANK + at, _BOUND),
        )
        for at in range(_RANK)
    ]


def _sum_of_outer(factors: list[tuple[jax.Array, jax.Array]], dtype: str) -> jax.Array:
    return jnp.asarray(sum(rows[:, None] * columns for rows, columns in factors), dtype)


def _kernel(params: Matmul, group: Group) -> Kernel:
    (m, k, n), out = _lengths(params, group.wiring.is_tpu), jnp.finfo(params.out_dtype or "float32")

    def inputs(keys: Keys) -> list[jax.Array]:
        terms = _terms(m, k, n, keys)
        return [
            jnp.zeros((m, n), out.dtype),
            _sum_of_outer([(term.rows, term.left) for term in terms], params.dtype),
            _sum_of_outer([(term.right, term.columns) for term in terms], params.dtype),
        ]

    def expected(keys: Keys) -> jax.Array:
        terms = _terms(m, k, n, keys)
        exact = _sum_of_outer([(at.rows * (at.left * at.right).sum(), at.columns) for at in terms], "float32")
        # The compiler may drop a conversion that the comparison widens again.
        return (
            lax.reduce_precision(exact, out.nexp, out.nmant).astype(out.dtype) if params.out_dtype else exact
        )

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        sums = jnp.dot(left, right, precision=precision_for(left.dtype), preferred_element_type=jnp.float32)
        return sums.astype(out.dtype)

    flops = 2.0 * m * k * n
    budget = _TPU_FLOPS_A_SAMPLE if group.wiring.is_tpu else _CPU_FLOPS_A_SAMPLE
    repeats = params.repeats or auto_launches(flops, budget)
    operation = Operation("matmul", work=flops, work_unit="FLOP", repeats=repeats)
    return Kernel(Pattern(group.mesh, inputs, expected), product, operation)


def footprint(params: Matmul, size: GroupSize) -> Footprint:
    m, k, n = _lengths(params, size.is_tpu)
    operands, result = k * (m + n), 4 * m * n
    widened = 0 if size.is_tpu else 4 * operands + result  # A CPU multiplies and compares copies.
    return Footprint(per_device=operands * jnp.dtype(params.dtype).itemsize + result + widened, per_host=0)


KIND = StageKind(
    "matmul",
    "A matrix product on each device",
    Matmul,
    footprint,
    lambda params, bench: _kernel(params, bench.group).run(params, bench),
    lambda params, group, seed: _kernel(params, group).planned,
    settle=settle,
    load=Load(("m",)),
)
