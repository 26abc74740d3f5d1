"""Makes a benchmark's inputs on the devices, and checks its output there against a closed form.

Nothing large crosses PCIe, and neither program has a collective, so they do not depend on what they test.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.harness.bench import Bench
from xrt.harness.compare import Expected, Verdict, compare
from xrt.harness.stage import Planned
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.runtime.shardings import Shape
from xrt.runtime.unstable import Device
from xrt.topology.group import GroupSize

# Each dtype holds every whole number up to this one, of either sign.
EXACT_UP_TO = {"float32": 2**24, "bfloat16": 2**8, "float16": 2**11, "int32": 2**30, "float8_e4m3fn": 2**4}
LANES = 128
_GOLDEN = np.uint32(0x9E3779B1)
_KEYS = 4


def tiled(elements: int, shards: int = 1) -> Shape:
    """Rows of 128 match the lanes of a TPU."""
    return (elements,) if elements % (LANES * shards) else (elements // LANES, LANES)


def mix(salt: Any, number: Any) -> jax.Array:
    """A hash of both, with MurmurHash3's finaliser."""
    bits: jax.Array = jnp.asarray(number).astype(jnp.uint32) * _GOLDEN + salt
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits ^ (bits >> 16)


def random_bits(shape: Shape, salt: Any, period: int | None = None) -> jax.Array:
    """A hash of each element's global index, so it is the same under any sharding."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        along = lax.broadcasted_iota(jnp.uint32, shape, axis)
        index = index * np.uint32(size % 2**32) + (along % period if period and axis == 0 else along)
    return mix(salt, index)


def whole_numbers(shape: Shape, salt: Any, bound: int) -> jax.Array:
    """From -bound up to bound - 1. `bound` is a power of two."""
    return (random_bits(shape, salt) & np.uint32(2 * bound - 1)).astype(jnp.int32) - bound


@dataclass(frozen=True)
class Keys:
    """The numbers from which one device's data is generated."""

    salt: Any  # Differs by round, so that a stale buffer is wrong, and by group.
    rank: Any
    source: Any  # The rank whose data it receives, where there is just one.
    sends: Any = 1


@dataclass(frozen=True)
class Pattern:
    """Each device of `mesh` holds one block of every array, and the blocks are joined along axis 0."""

    mesh: Mesh
    inputs: Callable[[Keys], Sequence[jax.Array]]
    expected: Callable[[Keys], jax.Array]
    # If set, only the senders' inputs are generated, and only the receivers' outputs are checked.
    is_pairwise: bool = False

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))

    @cached_property
    def input_specs(self) -> list[jax.ShapeDtypeStruct]:
        return [self._joined(block) for block in self._blocks(self.inputs)]

    @cached_property
    def output_block(self) -> jax.ShapeDtypeStruct:
        block: jax.ShapeDtypeStruct = self._blocks(self.expected)
        return block

    @cached_property
    def fill(self) -> Program:
        def make(given: jax.Array) -> Any:
            keys = Keys(*given)
            if not self.is_pairwise:
                return self.inputs(keys)
            zeros = [jnp.zeros(block.shape, block.dtype) for block in self._blocks(self.inputs)]
            return lax.cond(keys.sends != 0, lambda: list(self.inputs(keys)), lambda: zeros)

        return self.on_each_block(make, self._keys)

    @cached_property
    def check(self) -> Program:
        def differs(given: jax.Array, found: jax.Array) -> Any:
            keys = Keys(*given)

            def compared() -> jax.Array:
                return (found != self.expected(keys)).any()[None]

            if not self.is_pairwise:
                return compared()
            # A block that was not compared reads as wrong, so it can never be taken for a pass.
            return lax.cond(keys.source != keys.rank, compared, lambda: jnp.ones(1, bool))

        return self.on_each_block(differs, self._keys, self._joined(self.output_block))

    @property
    def planned(self) -> list[Planned]:
        return [Planned(self.fill), Planned(self.check)]

    def on_each_block(self, function: Callable[..., Any], *specs: jax.ShapeDtypeStruct) -> Program:
        spec = self.sharding.spec
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False)
        return Program.from_function(mapped, *specs, out_shardings=self.sharding)

    @property
    def _keys(self) -> jax.ShapeDtypeStruct:
        return self._joined(jax.ShapeDtypeStruct((_KEYS,), np.uint32))

    def _blocks(self, function: Callable[[Keys], Any]) -> Any:
        return jax.eval_shape(lambda keys: function(Keys(*keys)), jax.ShapeDtypeStruct((_KEYS,), np.uint32))

    def _joined(self, block: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        rows, *rest = block.shape
        return jax.ShapeDtypeStruct((self.mesh.size * rows, *rest), block.dtype, sharding=self.sharding)


@dataclass(frozen=True)
class Role:
    """One device's place in an operation."""

    group: int
    rank: int = 0
    source: int = 0
    sends: bool = True


class Verifier:
    """Runs a pattern's programs on one host. Every host of the mesh makes the same calls."""

    def __init__(self, bench: Bench, pattern: Pattern) -> None:
        self._bench, self._client, self._pattern = bench, bench.client, pattern
        self._fill, self._check = bench.client.compile(pattern.fill), bench.client.compile(pattern.check)
        self._round = 0

    def measure(
        self,
        check: str,
        roles: Mapping[Device, Role],
        timed: Callable[[list[Data]], Data],
        about: Mapping[Device, str] | None = None,
    ) -> None:
        """Each round makes new inputs, gives them to `timed`, and verifies what that returns.

        With `about`, only its devices are judged, and their text leads the detail of a failure.
        """
        judged = dict.fromkeys(self._bench.devices, "") if about is None else about
        (spec,) = self._fill.inputs
        for _ in self._bench.rounds():
            self._round += 1
            keys = {device: self._keys_for(roles[device]) for device in self._bench.devices}
            placed = self._client.transfer_shards_to_device(keys, spec.shape, spec.sharding)
            # No variable holds the payload, so it is freed before the next round allocates.
            self._verify(check, keys, placed, timed(self._filled(placed)), judged)

    def _filled(self, placed: Data) -> list[Data]:
        inputs = self._client.execute_replicated(self._fill, [placed])
        self._client.wait(inputs)
        return inputs

    def _verify(
        self,
        check: str,
        keys: Mapping[Device, np.ndarray],
        placed: Data,
        output: Data,
        about: Mapping[Device, str],
    ) -> None:
        (differing,) = self._client.execute_replicated(self._check, [placed, output])
        flags = self._client.get_shards(differing)
        for device, context in about.items():
            verdict = Verdict(True, 0.0)
            if self._client.transfer_from_device(flags[device]).any():
                verdict = self._explain(keys[device], self._client.get_shards(output)[device])
                verdict = replace(verdict, detail=f"{context}{verdict.detail}")
            self._bench.judge(check, device, verdict)
        self._client.wait(differing)  # Also on devices that are not judged, before the next round allocates.

    def _keys_for(self, role: Role) -> np.ndarray:
        (salt,) = np.random.SeedSequence([self._bench.seed, self._round, role.group]).generate_state(1)
        return np.array([salt, role.rank, role.source, role.sends], np.uint32)

    def _explain(self, own_keys: np.ndarray, shard: Data) -> Verdict:
        """Computes the expected block on this host's CPU, to report which elements are wrong."""
        client = self._client
        keys = client.transfer_to_device(own_keys, jax.local_devices(backend="cpu")[0])
        program = Program.from_function(lambda keys: self._pattern.expected(Keys(*keys)), keys.spec)
        (expected,) = client.execute(client.compile(program), [keys])
        verdict = compare(client.transfer_from_device(shard), Expected(client.transfer_from_device(expected)))
        unsure = Verdict(
            False,
            detail="the check failed on the device, but the same result is right on its host",
        )
        return unsure if verdict.passed else verdict


def precision_for(dtype: Any) -> str | None:
    """A TPU's default precision rounds float32 operands to bfloat16."""
    return "highest" if dtype == jnp.float32 else None


def widening(dtype: str, size: GroupSize) -> int:
    """A CPU runs collectives of narrow floats on copies in float32."""
    return 1 if size.is_tpu else 4 // jnp.dtype(dtype).itemsize


def staging(size_bytes: int, size: GroupSize) -> int:
    """Between TPU slices, each device's data passes through its host, on the way out and on the way in."""
    return 2 * size_bytes * size.devices_per_host if size.is_tpu and size.slices > 1 else 0
