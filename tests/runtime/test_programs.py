"""Programs and serialised executables that raw execution would crash on."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import cache_in
from contract import GSPMD, VALUES, centred, grid, like, line, run
from jax.experimental.layout import Format, Layout
from jax.interpreters import mlir
from support import finish

import xrt
from xrt.runtime import unstable
from xrt.runtime.pjrt import PjrtClient

SPEC = like(VALUES)
CLIENTS = pytest.mark.parametrize(
    "client", [xrt.get_client("pjrt"), xrt.get_client("ifrt")], ids=["pjrt", "ifrt"]
)


def module(body, kind="tensor<4xf32>", more=""):
    return f"func.func @main(%x: {kind}) -> {kind} {{\n {body}\n return %y : {kind}\n}}\n{more}"


def with_callback(x):
    return jax.pure_callback(np.sin, SPEC, x)


NEGATE = "%y = stablehlo.negate %x : "
CALL = "%y = call @{}(%x) : (tensor<4xf32>) -> tensor<4xf32>"
COMPOSITE = '%y = stablehlo.composite "my.op" %x {decomposition = @g} : (tensor<4xf32>) -> tensor<4xf32>'
PERMUTE = """%y = "stablehlo.collective_permute"(%x) {source_target_pairs = dense<[[0, 9]]> : tensor<1x2xi64>}
    : (tensor<4xf32>) -> tensor<4xf32>"""


@pytest.mark.processes
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no function called @main"),
        ("HloModule m", "not valid StableHLO"),
        (module(NEGATE + "tensor<5xf32>"), "not valid StableHLO.*2:"),
        (module(NEGATE + "tensor<4xf32>")[:-8], "not valid StableHLO"),
        (module(NEGATE + "tensor<?xf32>", "tensor<?xf32>"), r"argument 0 is tensor<\?xf32>.*DynamicProgram"),
        (module(NEGATE + "tensor<4xf64>", "tensor<4xf64>"), "float64, which JAX would narrow"),
        (
            module("%y = stablehlo.create_token : !stablehlo.token", "!stablehlo.token"),
            "argument 0 is !stablehlo",
        ),
        (module(CALL.format("main")), "calls @main recursively"),
        (
            module(CALL.format("f"), more="func.func private @f(tensor<4xf32>) -> tensor<4xf32>"),
            "not define it",
        ),
        (module(COMPOSITE, more=module(COMPOSITE).replace("@main", "private @g")), "calls @g recursively"),
        (GSPMD.replace("[1,4]0,3,1,2", "[1,4]<=[2]"), "its tiles and its devices do not match"),
        (module(PERMUTE), "collective_permute outside a manual computation"),
        (
            "module attributes {mhlo.num_replicas = 2 : i32} {" + module(NEGATE + "tensor<4xf32>") + "}",
            "replicas",
        ),
        (GSPMD.replace("@Sharding", "@SPMDFullToShardShape"), "manual partitioning"),
        (GSPMD.replace("[1,4]0,3,1,2", "[1,2]0,1"), r"different device counts: \[2, 4\]"),
        (GSPMD.replace("[1,4]0,3,1,2", "[1,4]2,3,1,0"), "different orders of its devices"),
        (GSPMD.replace("{replicated}", "{replica}"), "is not an HloSharding"),
        (GSPMD.replace("[4,1]0", "[1,1,4]0"), "too few dimensions"),
        (GSPMD.replace("8x12", "6x12"), "argument 0 has shape .* does not divide"),
        (b"\xff\xfe\x00", "neither MLIR bytecode nor UTF-8"),
        (b"ML\xefR\x0d", "damaged bytecode"),
        (None, "must be StableHLO text or bytecode"),
    ],
)
def test_modules_that_are_refused(text, message):
    with pytest.raises(xrt.ArgumentError, match=message):
        xrt.Program.from_stablehlo(text)


@CLIENTS
def test_a_module_that_only_the_compiler_can_refuse(client):
    text = module("%y = stablehlo.custom_call @nowhere(%x) : (tensor<4xf32>) -> tensor<4xf32>")
    with pytest.raises(xrt.ProgramError, match=r"the compiler refused program.*nowhere"):
        client.compile(xrt.Program.from_stablehlo(text))


@pytest.mark.processes
def test_bytecode_that_crashes_or_hangs_its_reader(monkeypatch):
    bytecode = mlir.module_to_bytecode(jax.jit(jnp.sin).lower(SPEC).compiler_ir())
    assert "stablehlo.sine" in xrt.Program.from_stablehlo(bytecode).stablehlo
    monkeypatch.setattr(unstable, "BYTECODE_READER", "import os; os.abort()")
    with pytest.raises(xrt.ProgramError, match=r"damaged bytecode.*the reader crashed"):
        xrt.Program.from_stablehlo(bytecode)
    monkeypatch.setattr(unstable, "BYTECODE_READER", "import signal; signal.pause()")
    monkeypatch.setattr(
        subprocess, "run", lambda *a, real=subprocess.run, **k: real(*a, **k | {"timeout": 0.1})
    )
    with pytest.raises(xrt.ProgramError, match="reading it timed out"):
        xrt.Program.from_stablehlo(bytecode)


def test_callbacks_and_effects_are_refused_from_every_source():
    counter = jax.new_ref(jnp.zeros(()))

    def counting(x):
        counter[...] += 1
        return x

    for function in (with_callback, lambda x: jax.debug.print("{}", x, ordered=True) or x):
        with pytest.raises(xrt.ProgramError, match="function calls back to the host"):
            xrt.Program.from_function(function, SPEC)
    with pytest.raises(xrt.ProgramError, match="module calls back to the host"):
        xrt.Program.from_stablehlo(jax.jit(with_callback).lower(SPEC).as_text())
    with pytest.raises(xrt.ProgramError, match="function has effects"):
        xrt.Program.from_function(counting, SPEC)


@pytest.mark.parametrize(
    ("function", "specs", "options", "message"),
    [
        (jnp.sin, [VALUES], {}, r"argument 0 \(x\) must be a jax.ShapeDtypeStruct, found ndarray"),
        (jnp.sin, [like(np.zeros(2))], {}, r"argument 0 \(x\) is float64"),
        (jnp.sin, [SPEC], {"donate": 1}, "donate names argument 1, but there are 1"),
        (jnp.sin, [SPEC], {"out_shardings": [None, None]}, "has 2 entries for 1 output"),
        (jnp.sin, [SPEC], {"out_shardings": jax.P("x")}, "the sharding of output 0 must be a device or"),
        (jnp.sum, [SPEC], {"out_shardings": line("x")}, "output 0 has shape .* too few dimensions"),
        (centred()[0], [SPEC], {}, "the function uses other devices than the program's, device 0"),
        (lambda x: None, [SPEC], {}, "returns no array"),
        (lambda: jax.random.key(0), [], {}, "output 0 has dtype key.*key_data"),
        (
            lambda x, y: x + y,
            [like(VALUES, line("x")), like(VALUES, line("x", order=(1, 0, 2, 3)))],
            {},
            r"argument 1 \(y\) has .* but argument 0 \(x\) has .* one order",
        ),
    ],
)
def test_functions_that_are_refused(function, specs, options, message):
    with pytest.raises(xrt.ArgumentError, match=message):
        xrt.Program.from_function(function, *specs, **options)


def test_exports_and_specs_that_do_not_fit():
    exported = jax.export.export(jax.jit(jnp.sin))(like(VALUES, grid("a")))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * n,"), np.float32)
    even = jax.export.export(jax.jit(jnp.sin))(symbolic)
    for arguments, options, message in [
        ([exported, like(VALUES.T)], {}, r"argument 0 is float32\[12, 8\], expected float32\[8, 12\]"),
        ([exported, SPEC, SPEC], {}, "takes 1 argument, found 2 specs"),
        ([exported], {"devices": jax.devices()[:2]}, "exported is for 4 devices, found 2"),
        (
            [even, like(VALUES[0], line())],
            {"devices": jax.devices()[:2]},
            "are on other devices than exported",
        ),
        ([even], {"devices": jax.devices()[0]}, "devices must list"),
        ([even], {}, "argument 0 needs whole numbers as its shape"),
        ([even, like(VALUES[0, :3])], {}, "exported cannot be lowered"),
        ([jax.export.export(jax.jit(jnp.sin), platforms=["tpu"])(SPEC)], {}, "exported is for tpu, not cpu"),
        ([bytes(exported.serialize())[:200]], {}, "exported is damaged"),
        ([jnp.sin], {}, "must be a jax.export.Exported or bytes"),
    ]:
        with pytest.raises(xrt.ArgumentError, match=message):
            xrt.Program.from_export(*arguments, **options)


@CLIENTS
def test_a_module_of_one_device_runs_sharded_and_from_any_editor(client):
    text = "\ufeff" + module(NEGATE + "tensor<4xf32>").replace("\n", "\r\n")
    (y,) = run(
        client, xrt.Program.from_stablehlo(text.encode(), like(VALUES[0, :4], line("x"))), VALUES[0, :4]
    )
    assert (y.sharding, client.transfer_from_device(y).tolist()) == (line("x"), [0, -1, -2, -3])


@CLIENTS
def test_serialized_executables_that_are_refused(client, uncached):
    serialized = client.serialize(client.compile(xrt.Program.from_function(jnp.sin, SPEC)))
    other = xrt.get_client({"pjrt": "ifrt", "ifrt": "pjrt"}[client.name])
    version = f'"jax": "{jax.__version__}"'.encode()
    for loader, given, message in [
        (client, b"", "not what client.serialize returns"),
        (client, serialized[:30], "damaged or cut short"),
        (client, serialized[:-1], "damaged or cut short"),
        (client, serialized[:-99] + bytes([serialized[-99] ^ 1]) + serialized[-98:], "damaged"),
        (client, serialized.replace(version, b'"jax": "0.4.1"'), "made with jax 0.4.1, but this is"),
        (other, serialized, f"made with client {client.name}, but this is {other.name}"),
    ]:
        with pytest.raises(xrt.ProgramError, match=message):
            loader.deserialize(given)


FRESH_PROCESS = """
import pathlib, sys, jax, numpy as np, xrt
client, given = xrt.get_client(sys.argv[1]), pathlib.Path(sys.argv[2]).read_bytes()
is_compiled = given.startswith(b"xrt")
executable = client.deserialize(given) if is_compiled else client.compile(xrt.Program.from_stablehlo(given))
x = client.transfer_to_device(4 * np.eye(2, dtype=np.float32), jax.devices()[0])
print(client.transfer_from_device(client.execute(executable, [x])[0]).tolist())
"""


@pytest.mark.processes
@pytest.mark.parametrize(("name", "form"), [("pjrt", "executable"), ("ifrt", "executable"), ("pjrt", "text")])
def test_a_lapack_call_runs_in_a_process_that_never_lowered_one(tmp_path, monkeypatch, name, form, uncached):
    client, program = (
        xrt.get_client(name),
        xrt.Program.from_function(jnp.linalg.cholesky, like(VALUES[:2, :2])),
    )
    saved = program.stablehlo.encode() if form == "text" else client.serialize(client.compile(program))
    (tmp_path / "saved").write_bytes(saved)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    ran = finish([sys.executable, "-c", FRESH_PROCESS, name, tmp_path / "saved"])
    assert ran.stdout == "[[2.0, 0.0], [0.0, 2.0]]\n", ran.stderr


def test_an_export_keeps_its_donations():
    step = jax.jit(lambda unused, x, state: state + x, donate_argnums=2)
    exported = jax.export.export(step, platforms=["cpu", "tpu"])(SPEC, SPEC, SPEC)
    assert xrt.Program.from_export(exported).signature.donated == (2,)
    assert xrt.Program.from_export(exported, donate=()).signature.donated == ()


@CLIENTS
def test_a_weakly_typed_spec_and_a_mesh_in_context(client):
    half = VALUES.astype(jnp.bfloat16)
    with jax.set_mesh(line().mesh):
        program = xrt.Program.from_function(
            jnp.multiply, jax.ShapeDtypeStruct((), "f4", weak_type=True), like(half)
        )
    (y,) = run(client, program, np.float32(2), half)
    assert y.sharding == line()
    np.testing.assert_array_equal(client.transfer_from_device(y), half + half, strict=True)


@CLIENTS
def test_a_module_with_a_dynamic_size_inside(client):
    bounded = "tensor<?xf32, #stablehlo.bounds<4>>"
    text = f"""func.func @main(%x: tensor<4xf32>, %n: tensor<i32>) -> tensor<f32> {{
      %some = stablehlo.set_dimension_size %x, %n, dim = 0 : (tensor<4xf32>, tensor<i32>) -> {bounded}
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %sum = stablehlo.reduce(%some init: %zero) applies stablehlo.add across dimensions = [0]
        : ({bounded}, tensor<f32>) -> tensor<f32>
      return %sum : tensor<f32>
    }}"""
    (total,) = run(client, xrt.Program.from_stablehlo(text), VALUES[0, :4], np.int32(3))
    assert client.transfer_from_device(total) == 3


def test_executables_that_would_serialize_without_their_code(uncached, tmp_path):
    client = xrt.get_client("ifrt")
    serialized = client.serialize(executable := client.compile(xrt.Program.from_function(jnp.cos, SPEC)))
    assert client.serialize(client.deserialize(serialized)) == serialized
    cache_in(tmp_path)
    with pytest.raises(xrt.ProgramError, match="may come from jax_compilation_cache_dir"):
        client.serialize(executable)


def test_pjrt_uses_jaxs_compilation_cache_and_still_serializes_its_code(uncached, tmp_path, monkeypatch):
    cache_in(tmp_path)
    events, (first, second) = [], (xrt.Program.from_function(lambda x: x * x + 1, SPEC) for _ in range(2))
    monkeypatch.setattr("jax._src.monitoring.record_event", events.append)
    PjrtClient().compile(first)
    executable = (client := PjrtClient()).compile(second)
    assert events.count("/jax/compilation_cache/cache_hits") == 1
    loaded = client.deserialize(client.serialize(executable))
    (y,) = client.execute(loaded, [client.transfer_to_device(VALUES, jax.devices()[0])])
    np.testing.assert_array_equal(client.transfer_from_device(y), VALUES * VALUES + 1)


def test_an_output_with_a_layout_of_its_own_is_refused():
    """The next raw execution would read it in the default one."""
    transposed = Format(Layout((1, 0)), jax.sharding.make_single_device_sharding(jax.devices()[0]))
    lowered = jax.jit(lambda x: (x,), out_shardings=transposed).lower(SPEC)
    signature = xrt.Program.from_function(jnp.sin, SPEC).signature
    with pytest.raises(xrt.ProgramError, match="gives an output a layout"):
        xrt.Program("function", lowered, signature, [None])


def test_one_program_serves_both_clients():
    program = xrt.Program.from_function(jnp.cumsum, like(VALUES[0], line("x")))
    for client in (xrt.get_client("ifrt"), xrt.get_client("pjrt")):
        assert client.transfer_from_device(run(client, program, VALUES[0])[0])[-1] == 66
