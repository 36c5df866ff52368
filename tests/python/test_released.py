"""Programs and data of every release keep working. record_release.py wrote each folder, with that release."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from record_release import LENGTH, schemas, signatures

from anymask import masks
from anymask.token_drop import KeepSchedule

pytestmark = pytest.mark.parametrize(
    "release", sorted((Path(__file__).parent / "released").iterdir()), ids=lambda x: x.name
)


@pytest.fixture
def data(release):
    return pickle.loads((release / "data.pickle").read_bytes())


def test_every_call_is_still_accepted(release):
    released, today = json.loads((release / "api.json").read_text()), signatures() | schemas()
    assert not released.keys() - today.keys()
    for name, then in released.items():
        if not isinstance(then, list):
            assert today[name] == then, name
            continue
        positional = [p for p in then if p[1].startswith("POSITIONAL")]
        assert [p[:2] for p in today[name][: len(positional)]] == [p[:2] for p in positional], name
        defaults = {p[0]: p[2] for p in today[name]}
        for parameter, _, default in then:
            assert parameter in defaults and default in (None, defaults.pop(parameter)), f"{name}: {parameter}"
        assert all(p[2] is not None or p[1].startswith("VAR") for p in today[name] if p[0] in defaults), name


def test_pickled_masks_of_every_kind_open(data, device):
    for name, (mask, visible) in data["masks"].items():
        assert torch.equal(mask.to(device).to_dense(2, 1, LENGTH, LENGTH, device=device).cpu(), visible), name


def test_packed_words_read_as_they_did(data, device):
    for name, (words, packing) in data["words"].items():
        got = masks.packed(words.to(device), name, **packing).to_dense(2, 1, LENGTH, LENGTH)
        assert torch.equal(got.cpu(), data["masks"][name][1]), name


def test_a_keep_schedule_resumes(data):
    state, keep = data["schedule"]
    schedule = KeepSchedule(1, 1, 0)
    schedule.load_state_dict(state)
    assert (schedule.state_dict(), schedule.keep) == (state, keep)
