from unittest import mock

import pytest
import torch

from anger import torch_private
from anger.features.whisper.frontend import WhisperFrontEnd
from anger.torch_private import has_int8_kernel, linear, multiply_int8, pack_int8_weight


@pytest.fixture(params=["native", "unavailable"])
def onednn(request, monkeypatch):
    """Run a test with this CPU's operators, and with operators that raise as under an ISA limit."""
    if request.param == "unavailable":
        for name in ("_multiply_float32_with_onednn", "_multiply_int8_with_onednn"):
            monkeypatch.setattr(torch_private, name, mock.Mock(side_effect=RuntimeError))
    clear_kernel_caches()
    yield
    clear_kernel_caches()


def clear_kernel_caches():
    has_int8_kernel.cache_clear()
    torch_private._has_float32_kernel.cache_clear()


def test_linear_matches_matmul(onednn):
    rows, weight = torch.randn(2, 300, 100, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(linear(rows, weight), rows @ weight.T, atol=1e-4, rtol=0)


def test_multiply_int8_matches_matmul(onednn):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(0, 256, (2, 9, 128), generator=generator, dtype=torch.uint8)
    weight = torch.randint(-64, 65, (48, 128), generator=generator, dtype=torch.int8)
    scales, bias = torch.rand(2, 48, generator=generator)
    actual = multiply_int8(rows, weight, pack_int8_weight(weight, scales), scales, bias)
    torch.testing.assert_close(actual, rows.float() @ weight.float().T * scales + bias)


@pytest.mark.parametrize("onednn", ["unavailable"], indirect=True)
def test_auto_precision_is_float32_if_int8_operator_fails(onednn):
    assert WhisperFrontEnd().get_precision() == "float32"
