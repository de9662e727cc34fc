import socket

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.helpers import (
    ROOT,
    create_demo_rows,
    get_fast_overrides,
    read_scores,
    run_fast,
    start_script,
    wait_for_status,
    wait_for_success,
    write_manifest,
)
from tests.training.signal_callback import format_signal_override

CPU_DDP = ["trainer=ddp", "trainer.accelerator=cpu"]


@pytest.fixture
def odd_corpus(tmp_path):
    return [*write_manifest(tmp_path / "m.csv", create_demo_rows()[:-1]), "batch_frames=5000"]


def assert_models_are_close(first_directory, second_directory):
    first, second = (
        safetensors.torch.load_file(directory / "model.safetensors")
        for directory in (first_directory, second_directory)
    )
    torch.testing.assert_close(first, second, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("experiment", ["pohjalainen2013", "neiberg2008_lda"])
def test_two_ranks_score_each_utterance_once(odd_corpus, experiment, tmp_path):
    overrides = [f"experiment={experiment}", "folds=3", "memory_gb=0.002"]
    expected = read_scores(run_fast("evaluate", tmp_path / "one", *overrides, *odd_corpus))
    arguments = [*CPU_DDP, "trainer.devices=2", f"output_dir={tmp_path}/two"]
    arguments += get_fast_overrides(*overrides, *odd_corpus)
    output = wait_for_success(
        start_script("evaluate", *arguments, ANGER_CACHE=str(tmp_path / "cold"))
    )
    assert output.count("EER %") == 1
    assert "Warning" not in output and "deprecated" not in output
    assert len(read_scores(tmp_path / "two")) == 143
    np.testing.assert_allclose(read_scores(tmp_path / "two"), expected, atol=2e-3)


def test_two_nodes_with_separate_caches_give_the_one_rank_model(
    odd_corpus, plugin_directory, tmp_path
):
    network = "{frontend:{kind:log_mel},backend:{kind:attention,units:8}}"
    odd_corpus += ["plugins=[log_mel,attention]", f"+detector.branches.network={network}"]
    odd_corpus += ["ar.learnable=true", "gradient.steps=3", "gradient.utterances=33"]
    run_fast("train", tmp_path / "one", *odd_corpus)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    nodes = [
        start_script(
            "train",
            *get_fast_overrides(*odd_corpus, *CPU_DDP),
            *("trainer.devices=1", "trainer.num_nodes=2", "checkpoint_seconds=0"),
            f"output_dir={tmp_path}/two",
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=port,
            GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
            NODE_RANK=rank,
            ANGER_CACHE=str(tmp_path / rank),
        )
        for rank in "01"
    ]
    for node in nodes:
        wait_for_success(node)
    assert_models_are_close(tmp_path / "one", tmp_path / "two")


def test_signal_to_one_rank_stops_all_and_one_rank_resumes(odd_corpus, tmp_path, capsys):
    run_fast("train", tmp_path / "whole", *odd_corpus)
    arguments = [*CPU_DDP, "trainer.devices=2", format_signal_override("SIGUSR1", rank=1)]
    arguments += get_fast_overrides(*odd_corpus, f"output_dir={tmp_path}/resumed")
    output = wait_for_status(start_script("train", *arguments, PYTHONPATH=str(ROOT)), 138)
    assert output.count("Received SIGUSR1") == 1
    assert "Traceback" not in output
    run_fast("train", tmp_path / "resumed", *odd_corpus)
    assert "Resuming" in capsys.readouterr().err
    assert_models_are_close(tmp_path / "whole", tmp_path / "resumed")
