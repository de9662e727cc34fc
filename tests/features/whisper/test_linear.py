import pytest
import torch
from torch.nn.functional import gelu, linear

from anger.features.whisper.linear import Int8Linear


@pytest.mark.parametrize("follows_gelu", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_int8_linear_approximates_float32_at_any_frame_scale(follows_gelu, seed):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(40, 256, generator=generator) * torch.logspace(-3, 1, 40)[:, None]
    rows = torch.randn(1, 7, 256, generator=generator) * torch.logspace(0, 3, 7)[:, None]
    rows = gelu(rows) if follows_gelu else rows
    error = Int8Linear(weight, torch.zeros(40), follows_gelu)(rows) - linear(rows, weight)
    typical_output = rows.norm(dim=2, keepdim=True) * weight.std(1)
    assert (error / typical_output).abs().max() < 0.06


@pytest.mark.parametrize("follows_gelu", [False, True])
@pytest.mark.parametrize("value", [0.0, -0.1699, 3.0, 1e6])
def test_int8_linear_does_not_saturate_on_constant_operands(follows_gelu, value):
    weight = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 64)
    rows, bias = torch.full((1, 8, 64), value), torch.ones(3)
    actual = Int8Linear(weight, bias, follows_gelu)(rows)
    torch.testing.assert_close(actual, linear(rows, weight, bias), atol=0.02, rtol=0.01)
