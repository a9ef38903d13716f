"""Where each rank's training thread is, and what that says about a hang.

Our own modules say what a thread is doing in them with a `STACK_ACTIVITY` constant, so that they are free to move.
"""

import os
import re
import sys
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from scaletrain import errors
from scaletrain.distributed.world import Member
from scaletrain.errors import abridge

_PACKAGE = str(Path(errors.__file__).parent) + os.sep
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), _PACKAGE, "<")
_COMPILERS = re.compile(r"torch/(_dynamo/convert_frame|_inductor/compile_fx|utils/cpp_extension)")
_COLLECTIVES = re.compile(r"torch/distributed/|deepspeed/comm/")


@dataclass(frozen=True)
class StackSummary:
    call: int  # the roll call that this answers
    doing: str
    waits: bool  # in a collective
    compiling: bool
    stack: str


def locate(thread: int, call: int, device_busy: bool = False) -> StackSummary:
    """Under NCCL a collective returns at once, and the rank waits wherever it next needs its busy GPU."""
    innermost = sys._current_frames()
    frames = traceback.extract_stack(innermost[thread])
    inner = frames[-1]
    own = _users_frames(frames)
    where = ""
    if own:
        where = f" at {own[-1].filename}, line {own[-1].lineno}"
    waits = bool(_COLLECTIVES.search(inner.filename)) or _activity(innermost[thread]) == "waiting"
    if waits:
        public = next(frame for frame in reversed(frames) if not frame.name.startswith("_"))
        doing = f"waits in the collective {public.name}(){where}"
    elif device_busy:
        waits = True
        doing = "waits for its GPU, which is likely held up in a collective"
    elif inner.name == "_engine_run_backward":
        doing = "is in a backward, where ranks wait for each other's gradients"
    elif any(_activity(frame) == "loading data" for frame in _outwards(innermost[thread])):
        doing = f"is stuck loading data{where}"
    else:
        doing = f"is stuck in {(own or frames)[-1].name}(){where}"
    # A backward is compiled in autograd's own thread on a GPU.
    compiling = any(_compiles(frame) for start in innermost.values() for frame in _outwards(start))
    return StackSummary(call, doing, waits, compiling, "".join(frames.format()))


def _users_frames(frames: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """The user's code that scaletrain has called. The script that called scaletrain says nothing about a hang."""
    ours = [depth for depth, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE)]
    entry = min(ours, default=0)
    return [frame for frame in frames[entry:] if not frame.filename.startswith(_LIBRARIES)]


def _outwards(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _activity(frame: FrameType) -> str | None:
    """The `STACK_ACTIVITY` of the frame's module, or else of the nearest package around it."""
    name = frame.f_globals.get("__name__", "")
    if not frame.f_code.co_filename.startswith(_PACKAGE):
        return None
    while name:
        activity = getattr(sys.modules.get(name), "STACK_ACTIVITY", None)
        if activity:
            return activity
        name = name.rpartition(".")[0]
    return None


def _compiles(frame: FrameType) -> bool:
    if _COMPILERS.search(frame.f_code.co_filename):
        return True
    return _activity(frame) == "compiling" and frame.f_code.co_name != "step"  # a step runs what was compiled


def name_ranks(ranks: Iterable[int], members: Sequence[Member]) -> str:
    by_host: dict[str, list[str]] = defaultdict(list)
    for rank in sorted(ranks):
        by_host[members[rank].host].append(str(rank))
    return abridge([f"rank{'s' * (len(own) > 1)} {', '.join(own)} on {host}" for host, own in by_host.items()], 8)


def explain_hang(answers: Mapping[int, StackSummary], members: Sequence[Member]) -> tuple[list[str], str]:
    """A line for each group of ranks, the likely culprits first, and the groups' stacks."""
    everyone, lines = set(range(len(members))), []
    if silent := everyone - answers.keys():
        lines.append(f"{name_ranks(silent, members)}: no answer, so killed (out of memory?), stopped or cut off")
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, answer in sorted(answers.items()):
        groups[answer.doing].append(rank)
    ordered = sorted(
        groups.values(), key=lambda ranks: (not answers[ranks[0]].doing.startswith("is stuck"), len(ranks))
    )
    for ranks in ordered:
        answer, absent = answers[ranks[0]], everyone - set(ranks)
        missing = f"; missing there: {name_ranks(absent, members)}" if answer.waits and absent else ""
        lines.append(f"{name_ranks(ranks, members)}: {answer.doing}{missing}")
    return lines, "".join(f"\nStack of {name_ranks(ranks, members)}:\n{answers[ranks[0]].stack}" for ranks in ordered)
