from collections import Counter

import pytest
import torch
from monai.transforms import Compose, Randomizable, Transform

from monai_ext.datasets import CaseDataset, SeededBatchSampler, loaders
from monai_ext.datasets.loaders import SampleSpec
from monai_ext.errors import InputError


class ReportIndices(Randomizable, Transform):
    def __call__(self, case):
        return {"target": case["index"], "source": case.get("cutmix_source", case)["index"]}


def load_cases(annotations, device="cpu", repeats=()):
    items = [{"index": torch.tensor(i), "annotated": torch.tensor(a)} for i, a in enumerate(annotations)]
    for item, count in zip(items, repeats, strict=False):
        item["repeats"] = count
    dataset = CaseDataset(items, Compose([ReportIndices()]), device, label_key="index")
    assert dataset.load() == []
    return dataset


def test_cutmix_source_annotates_same_organs():
    dataset = load_cases([[True, True], [True, False], [True, True], [True, True]])
    sources = [{int(dataset[SampleSpec(index, seed)]["source"]) for seed in range(30)} for index in (0, 1)]
    assert sources == [{0, 2, 3}, {1}]


def test_case_dataset_limits_resident_cases(monkeypatch):
    monkeypatch.setattr(loaders, "MAX_GPU_RESIDENT_BYTES", 18)  # two cases
    dataset = load_cases([[True]] * 5, device="meta")
    first, second = ([dataset[index]["target"] for index in range(5)] for _ in range(2))
    assert all(tensor.is_meta for tensor in first)
    assert sum(a is b for a, b in zip(first, second, strict=True)) == 2


def test_sampler_repeats_case_that_is_loaded_once():
    dataset = load_cases([[True]] * 3, repeats=[1, 4])
    batches = SeededBatchSampler(dataset, batch_size=2, seed=0, repeats=2).get_batches(0)
    assert Counter(spec.case_index for batch in batches for spec in batch) == {0: 2, 1: 8, 2: 2}
    assert len(dataset.cases) == 3


@pytest.mark.parametrize("repeats", [0, 1.5, "2"])
def test_case_dataset_rejects_invalid_repeats(repeats):
    with pytest.raises(InputError, match=r'a\.nii: "repeats" must be a positive integer'):
        CaseDataset([{"image": "a.nii", "repeats": repeats}], Compose([ReportIndices()]))
