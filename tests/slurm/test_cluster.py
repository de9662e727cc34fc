"""The `slurm` preset on a real one-node SLURM cluster. Run it with `make test-slurm`."""

import getpass
import os
import secrets
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from lightning import Callback

from tests.helpers import ROOT, read_csv, read_scores, run_fast, start_script, wait_for_success

pytestmark = pytest.mark.slurm

SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
KillWait=10
NodeName={host} NodeAddr=127.0.0.1 CPUs=1 RealMemory=100000
PartitionName=low Nodes={host} PriorityTier=1 Default=YES
PartitionName=high Nodes={host} PriorityTier=2
"""


class FirstAttemptDelay(Callback):
    """Slows EM in a job's first attempt, and creates a file named after the job when it starts."""

    def __init__(self, marker_directory):
        self.marker_directory = Path(marker_directory)

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch > 2 and "SLURM_RESTART_COUNT" not in os.environ:
            name = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
            (self.marker_directory / name).touch()
            time.sleep(2)


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_slurm_command(*arguments):
    return subprocess.run(arguments, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("slurm")
    (directory / "munge.key").write_bytes(secrets.token_bytes(128))
    (directory / "munge.key").chmod(0o600)
    (directory / "slurm.conf").write_text(
        SLURM_CONFIG.format(
            host=socket.gethostname().partition(".")[0],
            user=getpass.getuser(),
            directory=directory,
            controller_port=find_free_port(),
            node_port=find_free_port(),
        )
    )
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    options = [f"--{option}={directory}/munge.{suffix}" for option, suffix in files.items()]
    daemons = [subprocess.Popen(["munged", "--foreground", "--force", *options])]
    try:
        wait_until((directory / "munge.socket").exists, 30)
        daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
        wait_until(lambda: "idle" in subprocess.getoutput("sinfo --noheader"), 60)
        yield
        run_slurm_command("scancel", "--partition=low")
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def test_requeued_and_preempted_jobs_give_the_uninterrupted_scores(cluster, tmp_path):
    sweep = ["-m", "gmm.components=4", "gmm.iterations=30", "folds=2", "seed=0,1,2"]
    expected_directory, directory = (
        run_fast("evaluate", tmp_path / "local", *sweep),
        tmp_path / "slurm",
    )
    resources = ("gpus_per_node=null", "cpus_per_task=1", "mem_gb=1")
    launcher = start_script(
        "evaluate",
        *sweep,
        "hydra/launcher=slurm",
        *(f"hydra.launcher.{resource}" for resource in resources),
        "checkpoint_seconds=1000",  # so that only a signal saves a checkpoint
        f"+callbacks.delay={{_target_:{__name__}.FirstAttemptDelay,marker_directory:{tmp_path}}}",
        f"output_dir={directory}",
        PYTHONPATH=str(ROOT),
    )

    def wait_for_job(index):
        return wait_until(lambda: next(tmp_path.glob(f"*_{index}"), None)).name

    try:
        run_slurm_command("scontrol", "requeue", wait_for_job(0))
        wait_for_job(1)
        run_slurm_command("sbatch", "--partition=high", "--output=/dev/null", "--wrap=true")
        # submitit asks SLURM for this signal shortly before the time limit.
        run_slurm_command("scancel", "--signal=USR2", wait_for_job(2))
        assert "3 jobs finished" in wait_for_success(launcher)
    finally:
        launcher.kill()

    logs = [path.read_text() for path in directory.rglob("*_log.err")]
    assert len(logs) == 3
    for log in logs:
        assert "saved the checkpoint" in log and "Resuming at stage em" in log, log
        assert "Traceback" not in log, log
    rows = read_csv(directory / "results.csv")
    assert [row["seed"] for row in rows] == ["0", "1", "2"]
    for row in rows:
        scores, expected = (read_scores(d / row["folder"]) for d in (directory, expected_directory))
        np.testing.assert_allclose(scores, expected, atol=1e-3)
