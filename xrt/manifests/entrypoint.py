"""The command that a RayJob runs."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xrt.config import hardware
from xrt.config.hardware import SliceShape
from xrt.config.load import load_config
from xrt.config.schema import PodConfig
from xrt.config.shipped import named_configs
from xrt.errors import InputError

_DEFAULT_CONFIG = "accept"
# Keys that the manifest sets, each with what to do instead.
_OWN_KEYS = {
    "out": "use --out",
    "resume": "a RayJob always resumes, so give a new --out for a new run",
    "pod.accelerator": "use --accelerator",
    "pod.topology": "use --topology",
    "pod.slices": "use --slices",
    "pod.hosts": "it follows from --topology, --slices and --chips-per-host",
}


@dataclass(frozen=True)
class Job:
    """The job's command-line options, not yet checked."""

    arguments: Sequence[str]
    out: str | None
    retries: int
    plan: bool

    @property
    def config(self) -> str:
        return self.arguments[0] if self.arguments else _DEFAULT_CONFIG


def entrypoint(job: Job, out: str, shape: SliceShape, slices: int, say: Callable[[str], None]) -> str:
    if job.config.startswith("-"):
        raise InputError(f"the job would take the config {job.config!r} for an option; put ./ in front")
    pod = [f"pod.accelerator={shape.accelerator}", f"pod.topology={shape.topology}", f"pod.slices={slices}"]
    if len(hardware.slice_shapes(shape.accelerator, shape.topology)) > 1:
        pod.append(f"pod.hosts={shape.hosts * slices}")
    overrides = [*map(_not_our_own, job.arguments[1:]), f"out={out}", "resume=true"]
    # The pod comes last, so that an override of its whole section cannot undo it.
    command = " ".join(map(_shell_word, ["python", "-m", "xrt", "run", job.config, *overrides, *pod]))
    if job.plan:
        # A mistake that is found only in the cluster costs a slice's start-up for every retry.
        from xrt.orchestrator.planning.preview import describe_plan

        _refuse_another_slice(load_config(job.config, overrides).pod, shape, slices)
        _check_place(job.config, say)
        for case in describe_plan(load_config(job.config, [*overrides, *pod]))["cases"]:
            if case["needs"]:
                raise InputError(
                    f"stages.{case['stage']} needs {case['needs']}, but the pod is {slices} x {shape}"
                )
    return command


def _not_our_own(override: str) -> str:
    key, equals, _ = override.partition("=")
    if key in _OWN_KEYS:
        raise InputError(f"{key} cannot be overridden here: {_OWN_KEYS[key]}")
    if not equals or key.startswith("-"):
        raise InputError(f"expected an override like seed=1, found {override!r}")
    return override


def _shell_word(text: str) -> str:
    """KubeRay pastes the entrypoint into a Bash script, and `ray job submit` quotes each word again.

    The script is a container's argument, in which Kubernetes first expands $(NAME) and $$. Closing and
    reopening the quotes after the $ hides those from it, and means nothing to a shell.
    """
    if re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"{text!a} is not UTF-8 text, which a manifest must be")
    return re.sub(r"\$(?=[$(])", "$''", shlex.quote(text))


def _refuse_another_slice(pod: PodConfig, shape: SliceShape, slices: int) -> None:
    """The flags have defaults, which must not quietly replace what a config says."""
    for key, configured, flagged in (
        ("accelerator", pod.accelerator, shape.accelerator),
        ("topology", pod.topology, shape.topology),
        ("slices", pod.slices if pod.slices > 1 else None, slices),
    ):
        if configured not in (None, flagged):
            raise InputError(f"the config has pod.{key} {configured}, but --{key} is {flagged}")


def _check_place(config: str, say: Callable[[str], None]) -> None:
    if config in named_configs():
        return
    if os.path.normpath(config).startswith(("/", "../", "~")):
        raise InputError(
            f"the job cannot read {config}, because its image holds only the files of the clone. "
            "Give a path relative to the clone's root, or --no-plan if the head has this file."
        )
    say(f"The job reads {config} from its image. Rebuild the image whenever that file changes.")
