"""Where a RayJob's results go. Its head is deleted when it ends, so only a bucket or a volume will do."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from xrt.errors import InputError
from xrt.manifests import names
from xrt.results.buckets import SCHEMES
from xrt.results.locations import Uri, is_uri, without_keys

_DEFAULT_MOUNT = "/results"


@dataclass(frozen=True)
class Volume:
    claim: str
    mount: str


def parse_volume(text: str) -> Volume:
    claim, colon, mount = text.partition(":")
    mount = posixpath.normpath(mount if colon else _DEFAULT_MOUNT)
    if not re.fullmatch(r"/[^/:][^:]*", mount) or not mount.isprintable():
        raise InputError(f"--volume: expected CLAIM or CLAIM:/ABSOLUTE/PATH, found {text!r}")
    return Volume(names.OBJECT.check("--volume", claim), mount)


def lasting_place(out: str | None, volume: Volume | None) -> str:
    if out is not None and is_uri(out):
        return _in_bucket(out)
    if out is None or volume is None:
        raise InputError(
            "a RayJob's head is deleted when it ends, so its results need a bucket or a volume: "
            "give --out gs://BUCKET/RUN, or --volume CLAIM --out RUN"
        )
    path = posixpath.normpath(posixpath.join(volume.mount, out))
    # The volume's root is not allowed: a new disk already holds lost+found.
    if PurePosixPath(volume.mount) not in PurePosixPath(path).parents:
        raise InputError(f"--out: {out!r} is not a folder inside the volume, which is at {volume.mount}")
    return _not_interpolated(path)


def _in_bucket(location: str) -> str:
    uri = Uri.parse(location)
    if uri.scheme not in SCHEMES or not uri.bucket:
        raise InputError(f"--out: expected a bucket, gs://BUCKET/RUN or s3://BUCKET/RUN; found {location!r}")
    if without_keys(location) != location:
        raise InputError("--out: anyone who can read the job would see these keys; give the pods a role")
    return _not_interpolated(location)


def _not_interpolated(location: str) -> str:
    if "${" in location:
        raise InputError(f"--out: xrt would read the '${{' in {location!r} as a reference to a config key")
    return location
