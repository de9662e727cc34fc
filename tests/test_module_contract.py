"""The behaviour that every registered front end and back end has as a torch module."""

import copy
import inspect
import pickle
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.export import Dim

from anger.errors import AngerError
from anger.models.detector import Detector
from anger.models.registry import BACK_ENDS, FRONT_ENDS, build_back_end, build_front_end
from tests.features.prosody.signals import synthesise_utterance
from tests.features.transformers_models import create_network, save_network
from tests.features.whisper.checkpoint import WIDTH, create_reference_encoder, write_checkpoint
from tests.processes import run_in_fork, use_thread_count

RATE = 8000
LENGTHS = (4000, 2345, 150, 0)

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@contextmanager
def use_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def assert_close(actual, expected, tolerance=2e-3):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=1e-3)


def assert_repr_names_every_parameter(module):
    for name in inspect.signature(type(module)).parameters:
        assert f"{name}=" in module.extra_repr()


@pytest.fixture(scope="module")
def encoder_settings(tmp_path_factory):
    directory = write_checkpoint(create_reference_encoder(), tmp_path_factory.mktemp("whisper"))
    return {"model": str(directory), "width": WIDTH, "layers": [1, 2], "precision": "int8"}


@pytest.fixture(scope="module")
def self_supervised_settings(tmp_path_factory):
    return {"model": save_network(create_network("wav2vec2"), tmp_path_factory.mktemp("wav2vec2"))}


@pytest.fixture(params=list(FRONT_ENDS))
def create_frontend(request):
    """A factory of one kind of front end. Pretrained networks get small random weights."""
    is_pretrained = request.param in ("encoder", "self_supervised")
    settings = request.getfixturevalue(f"{request.param}_settings") if is_pretrained else {}
    return lambda rate=RATE: build_front_end({"kind": request.param, **settings}, rate)


@pytest.fixture
def frontend(create_frontend):
    return create_frontend()


@pytest.fixture(scope="module")
def batch():
    """Waveforms whose samples are exact in int16, and their lengths."""
    waveforms = torch.stack([synthesise_utterance(RATE, seed)[:4000] for seed in (0, 2, 4, 5)])
    return (waveforms * 32768).round() / 32768, torch.tensor(LENGTHS)


class TestFrontEnd:
    def test_output_is_finite_and_has_declared_shape(self, frontend, batch):
        features, frame_counts = frontend(*batch), frontend.count_frames(batch[1])
        assert features.shape == (len(LENGTHS), frame_counts.max(), frontend.features)
        assert features.dtype == torch.float32
        assert features.isfinite().all() and features[0].any()
        assert frame_counts.min() == 1
        assert len(frontend.names) in (0, frontend.features)

    @pytest.mark.parametrize("lengths", [None, []])
    def test_empty_batch_returns_no_rows(self, frontend, batch, lengths):
        assert frontend(batch[0][:0], lengths).shape == (0, *frontend(batch[0]).shape[1:])

    def test_input_types_give_equal_features(self, frontend, batch):
        waveforms, lengths = batch
        expected, pcm = frontend(waveforms, lengths), (waveforms * 32768).short()
        read_only = np.frombuffer(pcm.numpy().tobytes(), np.int16).reshape(pcm.shape)
        negative_stride = waveforms.numpy()[:, ::-1].copy()[:, ::-1]
        column_major = waveforms.T.contiguous().T
        big_endian = read_only.astype(">i2")
        for values in (
            pcm,
            read_only,
            big_endian,
            negative_stride,
            column_major,
            waveforms.double(),
        ):
            assert_close(frontend(values, lengths), expected)
        for values in (list(LENGTHS), lengths.int(), np.array(LENGTHS, np.uint32)):
            assert_close(frontend(waveforms, values), expected)
        assert_close(frontend(waveforms.half()), frontend(waveforms.half().float()))

    @pytest.mark.parametrize(
        ("waveforms", "lengths", "message"),
        [
            (torch.zeros(800), None, r"\(batch, samples\), not \(800,\)"),
            (torch.zeros(1, 800, dtype=torch.int32), None, "int16, not torch.int32"),
            ("speech.wav", None, "waveforms must be a tensor or a numeric array, not str"),
            (torch.zeros(1, 800), torch.tensor([1.0]), "lengths must be integer"),
            (torch.zeros(1, 800), [801], "lengths must be from 0 to 800, not 801"),
            (torch.zeros(1, 800), [-1], "lengths must be from 0 to 800, not -1"),
            (torch.zeros(1, 800), 800, r"lengths must have shape \(1,\)"),
        ],
    )
    def test_invalid_input_is_rejected(self, frontend, waveforms, lengths, message):
        with pytest.raises(AngerError, match=message):
            frontend(waveforms, lengths)

    def test_unsupported_sample_rate_is_rejected(self, create_frontend):
        with pytest.raises(AngerError, match="sample_rate .* not 441"):
            create_frontend(441)

    def test_repr_prints_settings(self, frontend):
        assert_repr_names_every_parameter(frontend)
        assert "sample_rate=8000" in repr(frontend)

    def test_padding_is_ignored_and_input_is_unchanged(self, frontend, batch):
        waveforms, lengths = batch
        padded = waveforms.where(torch.arange(4000) < lengths[:, None], torch.nan)
        original = padded.clone()
        features = frontend(padded, lengths)
        torch.testing.assert_close(padded, original, atol=0, rtol=0, equal_nan=True)
        for row, frame_count in enumerate(frontend.count_frames(lengths)):
            expected = frontend(waveforms[None, row, : lengths[row]])[0]
            assert_close(features[row, :frame_count], expected)
            assert not features[row, frame_count:].any()

    def test_output_is_independent_of_thread_count(self, create_frontend, batch):
        with use_thread_count(1):
            expected = create_frontend()(*batch)
        with use_thread_count(3):
            assert_close(create_frontend()(*batch), expected)
            assert_close(create_frontend()(batch[0][:1]), expected[:1])

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_half_precision_rounds_only_the_output(self, frontend, batch, dtype):
        expected = frontend(*batch)
        torch.nn.Sequential(frontend).to(dtype)
        assert torch.equal(frontend(*batch), expected.to(dtype))
        assert torch.equal(frontend.float()(*batch), expected)

    def test_float64_matches_float32(self, create_frontend, batch):
        expected = create_frontend()(*batch).double()
        assert_close(create_frontend().double()(*batch), expected)
        with use_default_dtype(torch.float64):
            assert_close(create_frontend()(*batch), expected, 0.02)
            assert create_frontend().float()(*batch).dtype == torch.float32

    def test_autocast_has_no_effect(self, create_frontend, batch):
        with torch.autocast("cpu", torch.bfloat16):
            actual = create_frontend()(*batch)
        assert_close(actual, create_frontend()(*batch), 1e-5)

    def test_default_device_is_not_used(self, frontend, batch):
        with use_thread_count(1), torch.device("meta"):
            actual = frontend(*batch)
        assert_close(actual, frontend(*batch))

    def test_first_call_in_inference_mode_does_not_affect_later_calls(self, frontend, batch):
        with torch.inference_mode():
            expected = frontend(*batch)
        assert_close(frontend(batch[0].clone().requires_grad_(), batch[1]), expected)

    def test_output_can_feed_a_trainable_module(self, frontend, batch):
        head = torch.nn.Linear(frontend.features, 1)
        head(frontend(batch[0][:1])).sum().backward()
        assert head.weight.grad.any()

    def test_gradients_are_correct_where_declared(self, frontend, batch):
        waveforms, lengths = batch[0][:2, 1000:1500].double().requires_grad_(), [500, 300]
        features = frontend(waveforms, lengths)
        assert features.requires_grad == frontend.supports_gradients
        if frontend.supports_gradients:
            assert torch.autograd.grad(features.sum(), waveforms)[0].isfinite().all()
            frontend.double()
            assert torch.autograd.gradcheck(
                lambda values: frontend(values, lengths), waveforms, eps=1e-7, fast_mode=True
            )

    def test_state_dict_is_empty(self, frontend, batch):
        frontend(*batch)
        assert not frontend.state_dict()
        assert not frontend.load_state_dict({}).missing_keys

    def test_pickle_and_deepcopy_keep_output(self, frontend, batch):
        expected = frontend(*batch)
        assert torch.equal(pickle.loads(pickle.dumps(frontend))(*batch), expected)
        assert torch.equal(copy.deepcopy(frontend)(*batch), expected)

    def test_forked_child_gives_equal_output(self, frontend, batch):
        waveforms = batch[0].repeat(1, 10)  # large enough for intra-op parallelism
        with use_thread_count(2):
            expected = frontend(waveforms)
            assert torch.equal(run_in_fork(lambda: frontend(waveforms)), expected)

    def test_export_supports_dynamic_shapes_where_declared(self, frontend, batch):
        frontend.load_weights()
        batch_size, sample_count = Dim("batch_size"), Dim("sample_count", min=300)
        shapes = ({0: batch_size, 1: sample_count}, {0: batch_size})
        if not frontend.supports_tracing:
            with pytest.raises(RuntimeError):
                torch.export.export(frontend, batch, dynamic_shapes=shapes)
            return
        exported = torch.export.export(frontend, batch, dynamic_shapes=shapes).module()
        long_batch = batch[0][:2].repeat(1, 13), torch.tensor([51_000, 700])
        for arguments in (batch, long_batch, (batch[0][:1, :300], torch.tensor([77]))):
            assert_close(exported(*arguments), frontend(*arguments), 0.02)

    def test_compile_gives_one_graph_where_declared(self, frontend, batch):
        torch.compiler.reset()
        frontend.load_weights()
        compiled = torch.compile(frontend, fullgraph=True, backend="aot_eager")
        if frontend.supports_tracing:
            assert_close(compiled(batch[0]), frontend(batch[0]), 0.02)
        else:
            with pytest.raises(RuntimeError):
                compiled(batch[0])

    @pytest.mark.gpu
    @requires_cuda
    def test_gpu_is_deterministic_and_matches_cpu(self, frontend, batch):
        expected = frontend(*batch)
        arguments = batch[0].cuda(), batch[1]
        actual = frontend.cuda()(*arguments)
        torch.testing.assert_close(actual.cpu(), expected, atol=0.05, rtol=0.01)
        with torch.autocast("cuda"):
            assert torch.equal(frontend(*arguments), actual)


@pytest.fixture(params=list(BACK_ENDS))
def backend_kind(request):
    return request.param


@pytest.fixture(params=["mfcc", "prosody"], ids=["frames", "vectors"])
def backend_frontend(request):
    """A frame-level front end and one with a single vector per utterance."""
    return build_front_end({"kind": request.param}, RATE)


@pytest.fixture
def create_backend(backend_kind, backend_frontend):
    return lambda: build_back_end({"kind": backend_kind}, backend_frontend)


@pytest.fixture
def backend(create_backend):
    """A back end with its state perturbed, so that its scores depend on the input."""
    backend, generator = create_backend(), torch.Generator().manual_seed(0)
    for tensor in backend.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.rand(tensor.shape, generator=generator)
    return backend


@pytest.fixture
def create_packed_batch(backend_frontend):
    def create_batch(lengths):
        frame_counts = backend_frontend.count_frames(torch.tensor(lengths))
        shape = int(frame_counts.sum()), backend_frontend.features
        frames = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        return frames.bfloat16().float(), frame_counts  # exact in half precision

    return create_batch


@pytest.fixture
def packed_batch(create_packed_batch):
    return create_packed_batch(LENGTHS)


def test_detector_repr_prints_settings_of_its_modules():
    frontend, backend = {"kind": "mfcc", "cepstra": 5}, {"kind": "gmm", "components": 3}
    branch = {"frontend": frontend, "ar": {"r": 2}, "backend": backend, "weight": 0.5}
    detector = Detector(RATE, {"a": branch}, fusion="learned")
    for setting in ("fusion='learned'", "weight=0.5", "cepstra=5", "r=2", "components=3"):
        assert setting in repr(detector)
    assert_repr_names_every_parameter(detector.branches[0].filter)
    assert_repr_names_every_parameter(detector.branches[0].backend.first_gmm)


class TestBackEnd:
    def test_output_is_one_finite_score_per_utterance(self, backend, packed_batch):
        scores = backend(*packed_batch)
        assert scores.shape == (len(LENGTHS),) and scores.dtype == torch.float32
        assert scores.isfinite().all() and len(scores.unique()) == len(LENGTHS)

    def test_repr_prints_settings(self, backend):
        assert_repr_names_every_parameter(backend)

    def test_empty_batch_returns_no_scores(self, backend, packed_batch):
        assert backend(packed_batch[0][:0], packed_batch[1][:0]).shape == (0,)

    def test_input_types_give_equal_scores(self, backend, packed_batch):
        frames, frame_counts = packed_batch
        expected = backend(frames, frame_counts)
        for values in (frames.numpy(), frames.double(), frames.half(), frames.bfloat16()):
            assert_close(backend(values, frame_counts).float(), expected)
        for values in (frame_counts.numpy(), frame_counts.int()):
            assert_close(backend(frames, values), expected)

    def test_wrong_feature_count_is_rejected(self, backend, packed_batch):
        with pytest.raises(AngerError):
            backend(packed_batch[0][:, 1:], packed_batch[1])

    def test_scores_are_independent_of_batch_and_input_is_unchanged(self, backend, packed_batch):
        frames, frame_counts = packed_batch
        original = frames.clone()
        utterances = frames.split(frame_counts.tolist())
        expected = torch.cat([backend(rows, torch.tensor([len(rows)])) for rows in utterances])
        assert_close(backend(frames, frame_counts), expected)
        assert torch.equal(frames, original)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
    def test_cast_module_approximates_float32(self, backend, packed_batch, dtype):
        frames, frame_counts = packed_batch
        expected = backend(frames, frame_counts)
        assert_close(backend.to(dtype)(frames.to(dtype), frame_counts).float(), expected, 0.05)

    def test_state_dict_loads_under_any_default_dtype(self, backend, create_backend, packed_batch):
        expected = backend(*packed_batch)
        for dtype in (torch.float32, torch.float64):
            with use_default_dtype(dtype):
                restored = create_backend()
                restored.load_state_dict(backend.state_dict())
                assert_close(restored(*packed_batch).float(), expected)

    def test_autocast_and_default_device_have_no_effect(self, backend, packed_batch):
        with use_thread_count(1), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
            actual = backend(*packed_batch)
        assert_close(actual, backend(*packed_batch), 1e-5)

    def test_gradients_are_correct(self, backend, create_packed_batch):
        frames, frame_counts = create_packed_batch([600, 400])
        backend.double()
        assert torch.autograd.gradcheck(
            lambda values: backend(values, frame_counts),
            frames.double().requires_grad_(),
            fast_mode=True,
        )

    def test_pickle_and_deepcopy_keep_scores(self, backend, packed_batch):
        expected = backend(*packed_batch)
        assert torch.equal(pickle.loads(pickle.dumps(backend))(*packed_batch), expected)
        assert torch.equal(copy.deepcopy(backend)(*packed_batch), expected)

    def test_forked_child_gives_equal_scores(self, backend, create_packed_batch):
        arguments = create_packed_batch([4000] * 500)  # large enough for intra-op parallelism
        with use_thread_count(2):
            expected = backend(*arguments)
            assert torch.equal(run_in_fork(lambda: backend(*arguments)), expected)

    def test_export_supports_dynamic_shapes(self, backend, packed_batch, create_packed_batch):
        shapes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
        exported = torch.export.export(backend, packed_batch, dynamic_shapes=shapes).module()
        for arguments in (packed_batch, create_packed_batch([900, 80_000, 300])):
            assert_close(exported(*arguments), backend(*arguments))

    def test_compile_gives_one_graph(self, backend, packed_batch):
        torch.compiler.reset()
        compiled = torch.compile(backend, fullgraph=True, backend="aot_eager")
        assert_close(compiled(*packed_batch), backend(*packed_batch))

    @pytest.mark.gpu
    @requires_cuda
    def test_gpu_is_deterministic_and_matches_cpu(self, backend, packed_batch):
        expected = backend(*packed_batch)
        arguments = [tensor.cuda() for tensor in packed_batch]
        actual = backend.cuda()(*arguments)
        assert_close(actual.cpu(), expected)
        with torch.autocast("cuda"):
            assert torch.equal(backend(*arguments), actual)
