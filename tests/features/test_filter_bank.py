import pytest
import torch
from torchaudio.functional import melscale_fbanks

from anger.features.filter_bank import BandedFilterBank


@pytest.mark.parametrize("frame_count", [3, 1100])
@pytest.mark.parametrize("total_scale", [None, 0.25])
@pytest.mark.parametrize("empty_filter_count", [0, 30])
def test_banded_filter_bank_matches_dense_product(frame_count, total_scale, empty_filter_count):
    filters = melscale_fbanks(129, 300, 3400, 31, 8000).T
    weights = torch.cat([torch.zeros(empty_filter_count, 129), filters])
    squares = torch.rand(2, frame_count, 129, 2, generator=torch.Generator().manual_seed(0))
    expected = weights @ squares.sum(3).flatten(0, 1).T
    if total_scale:
        expected[-1] = total_scale * expected.sum(0)
    torch.testing.assert_close(BandedFilterBank(weights, total_scale)(squares.flatten(2)), expected)
