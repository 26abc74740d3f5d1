"""An executable as bytes: a line that names the format, a line of JSON, then a pickle."""

import hashlib
import io
import json
import pickle
from typing import Any

import jax
import jaxlib.version

from xrt.runtime.errors import ProgramError
from xrt.runtime.unstable import Device, LoadedExecutable

_FORMAT = b"xrt executable 1"


def dump(client: str, device: Device, contents: object) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            return item.id if isinstance(item, jax.Device) else None

    Pickler(body := io.BytesIO()).dump(contents)
    header = {**_setting(client, device), "sha256": hashlib.sha256(body.getbuffer()).hexdigest()}
    return b"\n".join([_FORMAT, json.dumps(header).encode(), body.getvalue()])


def load(client: str, serialized: object) -> Any:
    """Machine code that is damaged, or made for another runtime, would crash the process."""
    if not isinstance(serialized, bytes | bytearray) or not serialized.startswith(_FORMAT + b"\n"):
        raise ProgramError("serialized is not what client.serialize returns")
    try:
        _, line, body = serialized.split(b"\n", 2)
        header = json.loads(line)
        intact = header["sha256"] == hashlib.sha256(body).hexdigest()
    except (ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        raise ProgramError("serialized is damaged or cut short")
    platform = header.get("platform")
    devices = {device.id: device for device in jax.devices("cpu" if platform == "cpu" else None)}
    for key, ours in _setting(client, next(iter(devices.values()))).items():
        if header.get(key) != ours:
            raise ProgramError(f"serialized was made with {key} {header.get(key)}, but this is {ours}")

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, jax_id: int) -> Device:
            if jax_id not in devices:
                raise ProgramError(f"serialized runs on device {jax_id}, which this job does not have")
            return devices[jax_id]

    return Unpickler(io.BytesIO(body)).load()


def _setting(client: str, device: Device) -> dict[str, str]:
    return {
        "client": client,
        "platform": device.platform,
        "device kind": device.device_kind,
        "jax": jax.__version__,
        "jaxlib": jaxlib.version.__version__,
        "runtime": device.client.platform_version,
    }


def may_lack_code(loaded: LoadedExecutable) -> bool:
    """On CPU, an executable from JAX's compilation cache serialises without its code."""
    return bool(jax.config.values["jax_compilation_cache_dir"]) and loaded.client.platform == "cpu"
