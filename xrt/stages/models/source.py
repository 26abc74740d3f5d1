"""Where real weights come from: a folder, or a model on the Hugging Face Hub.

A source is pinned as `folder@digest` or `name@commit`. So a case's id follows the weights, and every host
reads the same ones.
"""

import functools
import hashlib
import importlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xrt.harness.provenance import Stamp

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_PINNED = re.compile(r"(.+)@([\w.-]+)")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(
            f"real weights need the `models` extra: pip install 'xrt-pod[models]' ({error})"
        ) from None


@dataclass(frozen=True)
class Checkpoint:
    name: str
    version: str
    is_folder: bool

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"

    def file(self, name: str) -> Path:
        if found := self._find(name):
            return found
        raise ValueError(f"{self.name} has no {name}")

    def json(self, name: str) -> dict[str, Any]:
        try:
            contents = json.loads(self.file(name).read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"{name} of {self.name} is not JSON: {error}") from None
        if not isinstance(contents, dict):
            raise ValueError(f"{name} of {self.name} is not a JSON object")
        return contents

    def weight_files(self) -> list[Path]:
        if single := self._find(_WEIGHTS):
            return [single]
        if not self._find(_INDEX):
            raise ValueError(f"{self.name} has neither {_WEIGHTS} nor {_INDEX}")
        files = self.json(_INDEX).get("weight_map")
        if not isinstance(files, dict):
            raise ValueError(f"{_INDEX} of {self.name} has no weight_map")
        return [self.file(name) for name in sorted(set(map(str, files.values())))]

    def _find(self, name: str) -> Path | None:
        if self.is_folder:
            path = Path(self.name).expanduser() / name
            return path if path.is_file() else None
        errors = optional("huggingface_hub.errors")
        try:
            return Path(optional("huggingface_hub").hf_hub_download(self.name, name, revision=self.version))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
            # Offline, a model in several files has no `model.safetensors` to find.
            if name == _WEIGHTS and self._is_cached(_INDEX):
                return None
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ValueError(
                f"{self.name} is not a folder, and downloading its {name} from the Hub failed: {cause}"
            ) from error

    def _is_cached(self, name: str) -> bool:
        cached = optional("huggingface_hub").try_to_load_from_cache(self.name, name, revision=self.version)
        return isinstance(cached, str)


def names_a_source(text: str) -> bool:
    return "/" in text or Path(_split(text)[0]).expanduser().is_dir()


def pin(text: str) -> Checkpoint:
    """On a host, where `text` is already pinned, this also shows that its folder is the driver's."""
    name, version = _split(text)
    if Path(name).expanduser().is_dir():
        digest = _digest(Checkpoint(name, "", is_folder=True))
        if version not in (None, digest):
            raise ValueError(f"the files in {name} have the digest {digest}, expected {version}")
        return Checkpoint(name, digest, is_folder=True)
    if not _HUB_NAME.fullmatch(name):
        raise ValueError(f"{name} is neither a folder here nor a Hub name, such as owner/model")
    return _pin_on_hub(name, version or "main")


def _split(text: str) -> tuple[str, str | None]:
    match = None if Path(text).expanduser().is_dir() else _PINNED.fullmatch(text)
    return (match[1], match[2]) if match else (text, None)


@functools.cache
def _pin_on_hub(name: str, revision: str) -> Checkpoint:
    """The Hub's cache keeps each file in a folder named for its commit."""
    return Checkpoint(
        name, Checkpoint(name, revision, is_folder=False).file("config.json").parent.name, is_folder=False
    )


def _digest(folder: Checkpoint) -> str:
    extras = [found for name in ("config.json", "tokenizer.json") if (found := folder._find(name))]
    with ThreadPoolExecutor() as threads:
        stamps = list(threads.map(Stamp.of, [*folder.weight_files(), *extras]))
    return hashlib.sha256(" ".join(str(stamp.digest) for stamp in stamps).encode()).hexdigest()[:16]
