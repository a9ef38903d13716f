"""Chooses the modules that FSDP can all-gather by themselves. Tied parameters must be gathered together."""

from collections import Counter

from torch import nn

from scaletrain.backends.parts import Part
from scaletrain.backends.shell import Shell


def untied(candidates: list[nn.Module], shell: Shell) -> list[nn.Module]:
    """The candidates that share no parameter with a module outside them."""
    uses_in_shell = _parameter_uses(shell)
    mounts = Counter(id(module) for _, module in shell.named_modules(remove_duplicate=False))
    found = []
    for module in candidates:
        times_mounted = mounts[id(module)]
        uses_inside = _parameter_uses(module)
        if all(uses_in_shell[identity] == uses * times_mounted for identity, uses in uses_inside.items()):
            found.append(module)
    return found


def untied_layers(part: Part, shell: Shell) -> list[nn.Module]:
    """The plain layers outside the blocks that could be gathered by themselves."""
    in_blocks: set[nn.Module] = set()
    for block in part.blocks:
        in_blocks.update(block.modules())
    parameters = part.parameters()
    loose = {id(parameters[name]) for name in part.loose}
    layers = []
    for module in shell.modules():
        is_plain_layer = type(module) in (nn.Embedding, nn.Linear)
        if is_plain_layer and module not in in_blocks and id(module.weight) not in loose:
            layers.append(module)
    return untied(layers, shell)


def _parameter_uses(root: nn.Module) -> Counter[int]:
    """For each parameter's id, how many names it has under `root`."""
    return Counter(id(parameter) for _, parameter in root.named_parameters(remove_duplicate=False))
