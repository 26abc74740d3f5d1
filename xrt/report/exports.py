"""`xrt export`."""

import pyarrow as pa

from xrt.config import values
from xrt.config.paths import user_path
from xrt.errors import InputError
from xrt.report.junit import junit
from xrt.results.folder import Folder, is_uri
from xrt.results.run import load_run

FORMATS = {"junit": junit}


def export_run(path: str, form: str, to: str) -> str:
    """Returns where it wrote."""
    write = FORMATS[values.parse("--format", values.choice("format", FORMATS), form)]
    contents = write(load_run(path))
    if not to.strip() or to.endswith("/") or (not is_uri(to) and user_path(to).is_dir()):
        raise InputError(f"--to: expected the name of a file, found the folder '{to}'")
    if not is_uri(to) and user_path(to).exists() and not user_path(to).is_file():
        raise InputError(f"--to: {to} is not a plain file, and would be replaced by one")
    parent, _, name = (to if is_uri(to) else str(user_path(to).resolve())).rpartition("/")
    folder = Folder(parent or "/")
    try:
        folder.make("")
        folder.write(name, contents)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"--to: cannot write {to}: {error}") from None
    return to
