"""Lists the ways in which parameters can fill an optimizer's groups, by shape, when each group keeps their order."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from scaletrain.checkpoint.imported.matching import Parameter
from scaletrain.checkpoint.imported.source import Entry, Shape

# From each position that has state, counted through all groups, to its parameter's key.
Assignment = frozenset[tuple[int, str]]
Rule = Callable[[Parameter, int], bool]  # whether a parameter may be in the group of this number

TOO_MANY: set[Assignment] = {frozenset({(-1, "one")}), frozenset({(-1, "another")})}  # stands for a search given up
_MOST_OPEN_WAYS = 2000


class Candidate(NamedTuple):
    """A parameter that the optimizer "must" hold, "may" hold, or may hold only as an "idle" one, without state."""

    parameter: Parameter
    role: Literal["must", "may", "idle"]


class _Way:
    """A partial assignment, as its last pair and the way before it. Equal ones are the same object."""

    def __init__(self, pair: tuple[int, str] | None = None, before: "_Way | None" = None) -> None:
        self._pair = pair
        self._before = before
        self._next: dict[tuple[int, str], _Way] = {}

    def then(self, position: int, key: str) -> "_Way":
        pair = (position, key)
        if pair not in self._next:
            self._next[pair] = _Way(pair, self)
        return self._next[pair]

    def assignment(self) -> Assignment:
        pairs = []
        way = self
        while way._pair and way._before:
            pairs.append(way._pair)
            way = way._before
        return frozenset(pairs)


def assignments(groups: Sequence[Sequence[Entry]], candidates: Sequence[Candidate], rule: Rule) -> set[Assignment]:
    """None, the only one, or two of several."""
    shapes = [[entry.shape for entry in group] for group in groups]
    sizes = tuple(map(len, groups))
    musts_left = sum(candidate.role == "must" for candidate in candidates)
    # By how far each group is filled: up to two ways that lead there.
    ways: dict[tuple[int, ...], list[_Way]] = {(0,) * len(groups): [_Way()]}
    for number, candidate in enumerate(candidates, 1):
        musts_left -= candidate.role == "must"
        allowed = [group for group in range(len(groups)) if rule(candidate.parameter, group)]
        following: dict[tuple[int, ...], list[_Way]] = {}
        for filled, earlier in ways.items():
            for now_filled, extended in _moves(candidate, allowed, shapes, filled, earlier):
                if musts_left <= sum(sizes) - sum(now_filled) <= len(candidates) - number:
                    known = following.get(now_filled, [])
                    following[now_filled] = list(dict.fromkeys([*known, *extended]))[:2]
        if len(following) > _MOST_OPEN_WAYS:
            return set(TOO_MANY)
        ways = following
    return {way.assignment() for way in ways.get(sizes, [])}


def _moves(
    candidate: Candidate,
    allowed: list[int],
    shapes: list[list[Shape | None]],
    filled: tuple[int, ...],
    ways: list[_Way],
) -> list[tuple[tuple[int, ...], list[_Way]]]:
    """Where `ways` lead if the candidate is left out, or is the next in one of the `allowed` groups."""
    moves = []
    if candidate.role != "must":
        moves.append((filled, ways))
    for group in allowed:
        place = filled[group]
        if place == len(shapes[group]):
            continue
        now_filled = (*filled[:group], place + 1, *filled[group + 1 :])
        if shapes[group][place] is None:
            moves.append((now_filled, ways))
        elif shapes[group][place] == candidate.parameter.shape and candidate.role != "idle":
            position = sum(map(len, shapes[:group])) + place
            moves.append((now_filled, [way.then(position, candidate.parameter.key) for way in ways]))
    return moves
