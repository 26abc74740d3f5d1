"""Follows each guide in docs/guides in an empty folder, with an xrt that was installed from a wheel.

Usage: python scripts/campaigns/follow_guides.py ENVIRONMENT [GUIDE ...]

ENVIRONMENT is a virtual environment with the wheel and pytest installed. A code block that begins with
`# FILE` is saved as that file, and each line of a shell block is run. A line for a real slice runs on a
simulated one, with a folder in place of the bucket.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

GUIDES = Path(__file__).parents[2] / "docs" / "guides"
SIMULATED = "xrt cluster sim --accelerator v6e --topology 4x4 --"


def commands(guide: Path, folder: Path) -> Iterator[tuple[str, int]]:
    """Each with the exit status that the guide promises. Saves the files that precede it."""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", guide.read_text(), re.DOTALL):
        if named := re.match(r"# (\S+\.\w+)\n", block):
            (file := folder / named[1]).parent.mkdir(exist_ok=True)
            file.write_text(block)
        for line in block.splitlines() if language == "sh" else ():
            command, _, status = line.partition("# exits with ")
            yield command.strip(), int(status or 0)


def follow(guide: Path, environment: Path) -> bool:
    variables = os.environ | {"PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as bucket:
        for command, promised in commands(guide, Path(folder)):
            line = command.replace("gs://my-bucket", bucket)
            line = f"{SIMULATED} {line} pod.platform=cpu" if line.startswith("ray job") else line
            print(f"$ {line}", flush=True)
            status = subprocess.run(line, shell=True, cwd=folder, env=variables).returncode
            if status != promised:
                print(f"{guide.name}: that exited with {status}, and the guide says {promised}")
                return False
    print(f"{guide.name} was followed to its end", flush=True)
    return True


if __name__ == "__main__":
    chosen = [GUIDES / name for name in sys.argv[2:]] or sorted(GUIDES.glob("*.md"))
    followed = [follow(guide, Path(sys.argv[1]).absolute()) for guide in chosen]
    sys.exit(not all(followed))
