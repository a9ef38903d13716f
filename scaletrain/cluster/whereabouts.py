"""Where each rank's training thread is, and what that says about a hang."""

import re
import sys
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from scaletrain.cluster.world import Member
from scaletrain.errors import abridge

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), str(Path(__file__).parent.parent), "<")
_COMPILING = re.compile(r"torch/(_dynamo/convert_frame|_inductor/compile_fx|utils/cpp_extension)|backends/cpu_adam")
_WAITING = re.compile(r"torch/distributed/|deepspeed/comm/|scaletrain/cluster/(world|lockstep|messages)")


@dataclass(frozen=True)
class Whereabouts:
    call: int  # the roll call that this answers
    doing: str
    waits: bool  # in a collective
    compiling: bool
    stack: str


def locate(thread: int, call: int, device_busy: bool = False) -> Whereabouts:
    """Under NCCL a collective returns at once, and the rank waits wherever it next needs its busy GPU."""
    stacks = {ident: traceback.extract_stack(frame) for ident, frame in sys._current_frames().items()}
    frames = stacks[thread]
    inner = frames[-1]
    outer = max((i for i, frame in enumerate(frames) if frame.filename.endswith("training/loop.py")), default=0)
    own = [frame for frame in frames[outer:] if not frame.filename.startswith(_LIBRARIES)]
    where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    if waits := bool(_WAITING.search(inner.filename)):
        public = next(frame for frame in reversed(frames) if not frame.name.startswith("_"))
        doing = f"waits in the collective {public.name}(){where}"
    elif device_busy:
        waits = True
        doing = "waits for its GPU, which is likely held up in a collective"
    elif inner.name == "_engine_run_backward":
        doing = "is in a backward, where ranks wait for each other's gradients"
    elif any("scaletrain/data/" in frame.filename for frame in frames):
        doing = f"is stuck loading data{where}"
    else:
        doing = f"is stuck in {(own or frames)[-1].name}(){where}"
    # A backward is compiled in autograd's own thread on a GPU.
    compiling = any(_COMPILING.search(f.filename) and f.name != "step" for stack in stacks.values() for f in stack)
    return Whereabouts(call, doing, waits, compiling, "".join(frames.format()))


def name_ranks(ranks: Iterable[int], members: Sequence[Member]) -> str:
    by_host: dict[str, list[str]] = defaultdict(list)
    for rank in sorted(ranks):
        by_host[members[rank].host].append(str(rank))
    return abridge([f"rank{'s' * (len(own) > 1)} {', '.join(own)} on {host}" for host, own in by_host.items()], 8)


def explain_hang(answers: Mapping[int, Whereabouts], members: Sequence[Member]) -> tuple[list[str], str]:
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
