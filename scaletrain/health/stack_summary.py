"""Where each rank's training thread is, and what that says about a hang.

Our own modules say what a thread is doing in them with a `STACK_ACTIVITY` constant, so that they are free to move.
"""

import os
import re
import sys
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType

from scaletrain import errors
from scaletrain.distributed.mesh import Mesh
from scaletrain.distributed.world import Member
from scaletrain.errors import abridge
from scaletrain.torch_internals import BACKWARD_FUNCTION

_PACKAGE = str(Path(errors.__file__).parent) + os.sep
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), _PACKAGE, "<")
_COMPILERS = re.compile(r"torch/(_dynamo/convert_frame|_inductor/compile_fx|utils/cpp_extension)")
_COLLECTIVES = re.compile(r"torch/distributed/|deepspeed/comm/")
_COLLECTIVE_OPERATOR = "ops._c10d_functional."  # as compiled code and DTensor call them
_MOST_PLACES = 8  # ranks on a line whose places on the axes are spelled out


@dataclass(frozen=True)
class StackSummary:
    """What one rank's training thread is doing, in words and as a stack trace."""

    call: int  # the number of the request for stacks that this answers
    doing: str
    waits: bool  # in a collective
    compiling: bool
    stack: str

    @property
    def is_stuck(self) -> bool:
        """In work of its own, and not for want of another rank."""
        return self.doing.startswith("is stuck")


def locate(thread: int, call: int, device_busy: bool = False) -> StackSummary:
    """Summarize the stack of `thread`.

    Under NCCL a collective returns at once, and the rank waits wherever it next needs its busy GPU.
    """
    innermost = sys._current_frames()
    frames = traceback.extract_stack(innermost[thread])
    inner = frames[-1]
    user_frames = _users_frames(frames)
    where = ""
    if user_frames:
        where = f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}"
    waits = bool(_COLLECTIVES.search(inner.filename)) or _activity(innermost[thread]) == "waiting"
    if waits:
        public = next(frame for frame in reversed(frames) if not frame.name.startswith("_"))
        doing = f"waits in the collective {public.name}(){where}"
    elif any(_COLLECTIVE_OPERATOR in (frame.line or "") for frame in frames):
        waits = True
        doing = "waits in a collective operator"
    elif device_busy:
        waits = True
        doing = "waits for its GPU, which is likely held up in a collective"
    elif inner.name == BACKWARD_FUNCTION:
        doing = "is in a backward, where ranks wait for each other's gradients"
    elif any(_activity(frame) == "loading data" for frame in _outwards(innermost[thread])):
        doing = f"is stuck loading data{where}"
    elif user_frames:
        doing = f"is stuck in {user_frames[-1].name}(){where}"
    else:
        doing = f"is stuck in {inner.name}()"
    # A backward is compiled in autograd's own thread on a GPU.
    compiling = any(_thread_compiles(frame) for frame in innermost.values())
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


def _thread_compiles(innermost: FrameType) -> bool:
    return any(_compiles(frame) for frame in _outwards(innermost))


def _compiles(frame: FrameType) -> bool:
    if _COMPILERS.search(frame.f_code.co_filename):
        return True
    return _activity(frame) == "compiling" and frame.f_code.co_name != "step"  # a step runs what was compiled


def name_ranks(ranks: Collection[int], members: Sequence[Member], mesh: Mesh | None = None) -> str:
    """Such as "ranks 0, 1 on node1, rank 2 on node2". With `mesh`, a few ranks come with their places on its axes."""
    by_host: dict[str, list[str]] = defaultdict(list)
    for rank in sorted(ranks):
        name = str(rank)
        if mesh and mesh.group_size > 1 and len(ranks) <= _MOST_PLACES:
            name += f" ({replace(mesh, rank=rank).place()})"
        by_host[members[rank].host].append(name)
    phrases = []
    for host, numbers in by_host.items():
        if len(numbers) == 1:
            phrases.append(f"rank {numbers[0]} on {host}")
        else:
            phrases.append(f"ranks {', '.join(numbers)} on {host}")
    return abridge(phrases, 8)


def explain_hang(
    answers: Mapping[int, StackSummary], members: Sequence[Member], mesh: Mesh | None = None
) -> tuple[list[str], str]:
    """A line for each group of ranks, the likely culprits first, and the groups' stacks."""
    everyone = set(range(len(members)))
    lines = []
    silent = everyone - answers.keys()
    if silent:
        lines.append(f"{name_ranks(silent, members, mesh)}: no answer, so killed (out of memory?), stopped or cut off")

    # Ranks that wait in one exchange are missing from another, through no fault of theirs.
    culprits = silent | {rank for rank, answer in answers.items() if answer.is_stuck}
    stacks = []
    for ranks in _groups_by_suspicion(answers):
        answer = answers[ranks[0]]
        names = name_ranks(ranks, members, mesh)
        line = f"{names}: {answer.doing}"
        absent = culprits or everyone - set(ranks)
        if answer.waits and absent:
            line += f"; missing there: {name_ranks(absent, members)}"
        lines.append(line)
        stacks.append(f"\nStack of {names}:\n{answer.stack}")
    return lines, "".join(stacks)


def _groups_by_suspicion(answers: Mapping[int, StackSummary]) -> list[list[int]]:
    """Groups of ranks that do the same. Stuck ones come before waiting ones, and small ones before large ones."""
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, answer in sorted(answers.items()):
        groups[answer.doing].append(rank)

    def order(ranks: list[int]) -> tuple[bool, int]:
        return not answers[ranks[0]].is_stuck, len(ranks)

    return sorted(groups.values(), key=order)
