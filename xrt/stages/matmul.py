"""A matrix product on each device, to find a slow chip."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from xrt import Footprint, GroupSize, param
from xrt.harness.kernel import Kernel, KernelStage, auto_launches, long_enough
from xrt.harness.patterns import EXACT_UP_TO, Keys, Pattern, mix, precision_for, whole_numbers
from xrt.harness.samples import Operation

_OUT_DTYPES = ("bfloat16", "float16", "float32")
_DTYPES = (*_OUT_DTYPES, "float8_e4m3fn")
_RANK = 3
_BOUND = 4
# Every sum of this many products is exact in float32.
_LONGEST = EXACT_UP_TO["float32"] // _BOUND**2
_TPU_FLOPS_A_SAMPLE, _CPU_FLOPS_A_SAMPLE = 4e13, 1e9
_CPU_LENGTH = 512


class Matmul(KernelStage):
    """A matrix product on each device"""

    m: int | None = param(
        "auto",
        minimum=1,
        load="device",
        about="rows of the result; auto: 1 ms of work on a TPU, 512 on a CPU",
    )
    k: int | None = param("auto", minimum=1, about="the contracted dimension")
    n: int | None = param("auto", minimum=1, about="columns of the result")
    dtype: str = param("bfloat16", choices=_DTYPES, label="value")
    out_dtype: str | None = param(None, choices=_OUT_DTYPES, about="dtype of the result; default float32")
    repeats: int | None = param("auto", minimum=1, about="launches in each sample")
    ops = ("matmul",)

    def settle(self) -> Self:
        if self.k and self.k > _LONGEST:
            raise ValueError(f"k is {self.k}, but results can be checked exactly only up to {_LONGEST}")
        return replace(self, out_dtype=None) if self.out_dtype == "float32" else self

    def sized_for(self, size: GroupSize) -> Self:
        auto = _CPU_LENGTH
        if size.is_tpu:
            auto = long_enough(size, lambda side, peaks: 2 * side**3 / (peaks.bf16_tflops * 1e12))
        return replace(self, m=self.m or auto, k=self.k or auto, n=self.n or auto)

    def kernel(self, mesh: Mesh, is_tpu: bool) -> Kernel:
        (m, k, n), out = self._lengths(), jnp.finfo(self.out_dtype or "float32")

        def inputs(keys: Keys) -> list[jax.Array]:
            terms = _terms(m, k, n, keys)
            return [
                jnp.zeros((m, n), out.dtype),
                _sum_of_outer([(term.rows, term.left) for term in terms], self.dtype),
                _sum_of_outer([(term.right, term.columns) for term in terms], self.dtype),
            ]

        def expected(keys: Keys) -> jax.Array:
            factors = [(at.rows * (at.left * at.right).sum(), at.columns) for at in _terms(m, k, n, keys)]
            exact = _sum_of_outer(factors, "float32")
            # The compiler may drop a conversion that the comparison widens again.
            rounded = lax.reduce_precision(exact, out.nexp, out.nmant) if self.out_dtype else exact
            return rounded.astype(out.dtype)

        def product(left: jax.Array, right: jax.Array) -> jax.Array:
            precision = precision_for(left.dtype)
            sums = jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)
            return sums.astype(out.dtype)

        flops = 2.0 * m * k * n
        budget = _TPU_FLOPS_A_SAMPLE if is_tpu else _CPU_FLOPS_A_SAMPLE
        repeats = self.repeats or auto_launches(flops, budget)
        operation = Operation("matmul", work=flops, work_unit="FLOP", repeats=repeats)
        return Kernel(Pattern(mesh, inputs, expected), product, operation)

    def footprint(self, size: GroupSize) -> Footprint:
        m, k, n = self._lengths()
        operands, result = k * (m + n), 4 * m * n
        widened = 0 if size.is_tpu else 4 * operands + result  # A CPU multiplies and compares copies.
        return Footprint(per_device=operands * jnp.dtype(self.dtype).itemsize + result + widened)

    def _lengths(self) -> tuple[int, int, int]:
        assert self.m and self.k and self.n
        return self.m, self.k, self.n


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
