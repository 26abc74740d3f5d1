"""Runs XLA's SPMD partitioner on a function, and stops the compiler right after it.

That pass is the same on every backend. What the CPU's does next would mislead: it widens bfloat16
collectives to float32. For a large model it would also take minutes.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.graph import equations
from xrt.harness.user_code import UserError
from xrt.runtime import hlo_sharding, unstable
from xrt.runtime.compile_only import gist
from xrt.sharded.communication.hlo import HloModule, elements_of

# XLA has no option to stop early. So the program gets one more output, a malformed call that the
# partitioner lets through, and that the one later pass which is left on refuses.
_STOP = jax.ffi.ffi_call("Eigh", jax.ShapeDtypeStruct((2, 2), np.float32))
_OPTIONS = {
    "xla_enable_hlo_passes_only": "async-collective,pre-spmd-partitioner,spmd-partitioner,eigh_expander",
    "xla_dump_hlo_pass_re": "spmd-partitioning",
    "xla_dump_large_constants": True,  # The tables of each partition's offsets.
}
_DUMPS = ["before_spmd-partitioning", "after_spmd-partitioning"]
_FRAMES = "jax_traceback_in_locations_limit"


class PartitioningError(UserError):
    """The function cannot be partitioned as one program."""


@dataclass(frozen=True)
class Partitioned:
    module: HloModule  # One device's program. Its last output is not the user's.
    mesh: Mesh
    log: str
    output_shardings: Sequence[str]

    def spec_of(self, output: int) -> PartitionSpec:
        """As the compiler chose it."""
        sharding = hlo_sharding.from_hlo_sharding(
            unstable.HloSharding.from_string(self.output_shardings[output]), self.mesh
        )
        if not isinstance(sharding, NamedSharding) or sharding.mesh.shape != self.mesh.shape:
            raise PartitioningError(f"the compiler lays an array out as {sharding}, which is on another mesh")
        return sharding.spec


def partition(
    function: Callable[..., Any],
    specs: Sequence[jax.ShapeDtypeStruct],
    out_shardings: Sequence[NamedSharding | None],
    mesh: Mesh,
    donate: Sequence[int] = (),
) -> Partitioned:
    """Allocates none of the arrays. The compiler chooses the outputs' shardings that are None."""

    def stopped(*arguments: Any) -> tuple[Any, ...]:
        return *jax.tree.leaves(function(*arguments)), _STOP(np.zeros((2, 2), np.float32))

    wanted = (*out_shardings, NamedSharding(mesh, PartitionSpec()))
    jitted = jax.jit(stopped, out_shardings=wanted, donate_argnums=donate, keep_unused=True)
    lowered = _lowered(jitted.trace(*specs))
    with tempfile.TemporaryDirectory(prefix="xrt-partition") as name:
        folder, refusal = Path(name), "it was not run"
        try:
            with _logging_to(folder / "log"):
                unstable.compile_unplaced(lowered, mesh.size, _OPTIONS | {"xla_dump_to": name})
        except jax.errors.JaxRuntimeError as error:
            refusal = gist(error)
        # One device needs no partitioner.
        stages = ["before_optimizations"] * 2 if mesh.size == 1 else _DUMPS
        before, after = (list(folder.glob(f"*.{stage}.*txt")) for stage in stages)
        if not (before and after):
            raise PartitioningError(f"XLA's partitioner failed: {refusal}")
        log, module = (folder / "log").read_text(errors="replace"), HloModule(after[0].read_text())
        root = before[0].read_text().rpartition("\nENTRY ")[2].partition("  ROOT ")[2].partition("\n")[0]
    # Tokens for ordered effects come first.
    return Partitioned(module, mesh, log, elements_of(root.partition(", sharding=")[2])[-len(wanted) :])


def _lowered(traced: jax.stages.Traced) -> Any:
    """For a TPU, unless it has a part that only the CPU can be given here."""
    frames, platforms = jax.config.values[_FRAMES], ["cpu", "tpu"]
    first, second = platforms if equations.callbacks_in(traced.jaxpr) else reversed(platforms)
    jax.config.update(_FRAMES, -1)  # The user's line can lie far out, behind those of Flax.
    try:
        with unstable.embedded_constants():
            with contextlib.suppress(NotImplementedError, ValueError):
                return traced.lower(lowering_platforms=(first,))
            return traced.lower(lowering_platforms=(second,))
    except (NotImplementedError, ValueError) as error:
        raise PartitioningError(f"it cannot be lowered as one program: {gist(error)}") from None
    finally:
        jax.config.update(_FRAMES, frames)


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """XLA writes its warnings to the process's standard error, past Python."""
    own = os.dup(2)
    try:
        with path.open("wb") as file:
            os.dup2(file.fileno(), 2)
            yield
    finally:
        os.dup2(own, 2)
        os.close(own)
