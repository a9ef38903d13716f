"""Each feature's main test again, with its tensors on a device: a GPU if there is one, and otherwise the stand-in."""

from contextlib import nullcontext
from functools import partial

import pytest
import test_activation_offload
import test_batch_loss
import test_batch_norm
import test_branching
import test_cross_entropy
import test_packing
import test_rollouts
import test_teachers
import test_terms
import test_whole_tensors
from thinning import matrix

from ranks import CUDA
from standin import stand_in

FEATURES = {
    "branching": test_branching.test_any_path_through_the_blocks,
    "batch_loss": test_batch_loss.test_same_weights_and_metrics,
    "terms": test_terms.test_a_term_without_a_count_adds_nothing_though_it_is_nan,
    "rollouts": test_rollouts.test_ranks_generate_different_lengths,
    "batch_norm": test_batch_norm.test_one_round_is_the_whole_batch,
    "teacher": test_teachers.test_a_teacher_ends_where_a_plain_loops_does,
    "whole_tensors": partial(test_whole_tensors.test_same_weights, name="factored"),
    "activation_offload": partial(test_activation_offload.test_same_weights, job="language", recompute=2),
    "chunked_loss": partial(
        test_cross_entropy.test_every_backend_trains_as_with_full_logits_in_one_process, kind="tied"
    ),
    "packing": partial(test_packing.test_packed_and_padded_give_the_plain_loops_weights, family="gemma2", pack=True),
}


def on_device(function, *args, **kwargs):
    with nullcontext() if CUDA else stand_in():
        return function(*args, **kwargs)


class OnDevice:
    """A group of ranks whose runs use the device."""

    def __init__(self, group):
        self.group = group

    def run(self, *args, **kwargs):
        results = self.group.run(on_device, *args, **kwargs)
        self.output = self.group.output
        return results


@pytest.mark.parametrize(
    ("feature", "backend"), matrix(list(FEATURES), ["zero3-offload", "fsdp-offload", "ddp", "fsdp", "zero2", "zero3"])
)
def test_same_weights(ranks, tmp_path, feature, backend):
    group = OnDevice(ranks(2))
    FEATURES[feature](lambda size: group, tmp_path, size=2, backend=backend)
