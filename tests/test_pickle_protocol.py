"""A plain pickle, translated for torch's `weights_only` reader, gives what `pickle` itself would."""

import io
import pickle
from collections import OrderedDict

import pytest
import torch

import scaletrain as st
from scaletrain.checkpoint.imported.protocol import as_torch_file
from scaletrain.checkpoint.imported.unpickling import load_metadata


def translated(value, protocol):
    return torch.load(io.BytesIO(as_torch_file(pickle.dumps(value, protocol))), weights_only=True)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_plain_data_comes_back_with_what_it_shares(protocol):
    names = [f"layers.{number}.weight" for number in range(5000)]  # several frames, and memo places past one byte
    shared = [1, "collections"]
    value = {
        "numbers": (0, -1, 255, 65536, 2**40, -(2**70), 0.5, True, False, None),
        "texts": ["", "größe", "two\nlines", "x" * 70000, "collections", "OrderedDict"],
        "classes": [OrderedDict(a=shared), torch.Size([2, 3]), "torch", torch.float32, torch.Size([]), OrderedDict()],
        "sizes": {name: (name, number) for number, name in enumerate(names)},
        "names": names,
        "shared": (shared, shared, (), [], {}),
    }
    back = translated(value, protocol)
    assert repr(back) == repr(value)
    assert back["shared"][0] is back["shared"][1] is back["classes"][0]["a"]


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_pickle_that_is_cut_anywhere_is_refused_by_name(tmp_path, protocol):
    whole = pickle.dumps({"größe": [torch.Size([2, 300]), 0.5, "größe"]}, protocol)
    for size in range(len(whole)):
        (tmp_path / ".metadata").write_bytes(whole[:size])
        with pytest.raises(st.UsageError, match=r"\.metadata is not readable.*copied whole"):
            load_metadata(tmp_path / ".metadata")
