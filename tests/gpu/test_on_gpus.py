"""`make test-gpu`: what a new GPU machine must pass. It needs no Java and no data.

Without the marker `gpu`, the same checks are rehearsed on CPU ranks that stand in for GPUs.
"""

import json
import sys

import pytest
import torch
from rigs.criteo import small_criteo
from support import ROOT, assert_same_weights, command, rigs_environment, torchrun, train_all

import xdeepfm
from xdeepfm.pipelines.runtime import extras

SMOOTH = [
    "model.dim=8",
    "model.dnn={layers: [16], dropout: 0, activation: silu}",
    "train.deep={eps: 0.001, init: 0.1}",
    "train.wide.eps=0.001",
    "train.dense={optimizer: sgd, lr: 0.01}",
    "train.patience=9",
]
OPTIMIZERS = {
    "rowwise_adagrad": [],
    "adagrad": ["train.deep.optimizer=adagrad"],
    "adam_ftrl": ["train.deep.optimizer=adam", "train.wide.optimizer=ftrl"],
}
NOISY = ["model.dnn={dropout: 0.3, batch_norm: true}"]
on_gpus = pytest.mark.gpu


class Machine:
    def __init__(self, folder, is_real):
        self.folder, self.is_real = folder, is_real
        self.gpus = torch.cuda.device_count() if is_real else 2
        self.config = small_criteo(folder, rows=700, batch_size=150)
        # Triton's interpreter is too slow for the CIN.
        self.words = ["train.device=cuda"] if is_real else ["train.fused_cin=false"]
        xdeepfm.preprocess(self.config)

    def train(self, ranks, runs):
        """`runs` has each one's folder and settings."""
        words = [[f"output={self.folder / name}", *SMOOTH, *self.words, *own] for name, own in runs]
        variables = {} if self.is_real else {"STAND_IN_GPUS_PER_NODE": str(ranks)}
        done = train_all(ranks, self.config, words, **variables)
        assert "without CUDA graphs" not in done.stderr and "are not used" not in done.stderr

    def step(self, ranks, config, *words):
        if ranks > self.gpus:
            pytest.skip("there is one GPU")
        done = command(
            *torchrun(ranks, "-m", "rigs.step", config, *self.words, *words), env=rigs_environment()
        )
        return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("real", marks=on_gpus),
        "stand-in",
    ],
)
def machine(request, tmp_path_factory):
    if request.param == "stand-in" and torch.cuda.is_available():
        pytest.skip("the real GPUs are checked")
    return Machine(tmp_path_factory.mktemp("gpu"), request.param == "real")


@pytest.fixture(scope="module")
def folder(machine):
    """Returns the results of runs on one CPU rank and on one GPU."""
    on_cpu = [
        [f"output={machine.folder / name}-cpu", *SMOOTH, "train.device=cpu", *own]
        for name, own in OPTIMIZERS.items()
    ]
    train_all(1, machine.config, on_cpu)
    stopped = [("resumed", [*NOISY, f"train.epochs={epochs}"]) for epochs in (1, 2)]
    machine.train(1, [*OPTIMIZERS.items(), *stopped, ("unbroken", [*NOISY, "train.epochs=2"])])
    return machine.folder


@on_gpus
def test_the_install():
    extras.check_fbgemm(torch.cuda.is_available(), "cuda")
    import fbgemm_gpu  # noqa: F401
    import triton  # noqa: F401

    assert torch.distributed.is_nccl_available()
    for gpu in range(torch.cuda.device_count()):
        ones = torch.ones(3, dtype=torch.int32, device=f"cuda:{gpu}")
        assert torch.ops.fbgemm.asynchronous_complete_cumsum(ones).tolist() == [0, 1, 2, 3]


@on_gpus
def test_the_triton_kernels_equal_the_definition():
    done = command(sys.executable, ROOT / "tests/rigs/triton_check.py", "compare", "cuda")
    assert done.stdout == "7 agree\n"


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_gpu_trains_as_a_cpu(folder, name):
    assert json.loads((folder / name / "training.json").read_text())["cuda_graphs"]
    assert_same_weights(folder / name, folder / f"{name}-cpu")


def test_a_resumed_run_ends_as_an_unbroken_one(folder, machine):
    assert_same_weights(folder / "resumed", folder / "unbroken", exact=not machine.is_real)


def test_all_gpus_train_as_a_cpu(folder, machine):
    if machine.gpus == 1:
        pytest.skip("there is one GPU, so NCCL has nothing to carry")
    kinds = ["auto", "table_wise", "row_wise", "column_wise", "data_parallel"]
    kinds = kinds if machine.is_real else kinds[:1]  # test_gpu_plans.py has the others
    runs = [(kind, [*OPTIMIZERS["adagrad"], f"train.sharding={kind}"]) for kind in kinds]
    machine.train(machine.gpus, runs)
    for kind in kinds:
        assert_same_weights(folder / kind, folder / "adagrad-cpu")


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (1, []),
        (1, [*OPTIMIZERS["adam_ftrl"], "train.cuda_graphs=false", "model.cin.bias=true"]),
        (2, ["train.table_sharding={C1: row_wise, C2: data_parallel, C3: table_wise}"]),
    ],
)
def test_a_step_does_not_make_the_host_wait(machine, ranks, words):
    found = machine.step(ranks, machine.config, "model.dim=8", *words)
    assert found["waits"] == []
    if not words:
        assert found["graphs"] and found["lazy_updates"] == ["TritonLazyUpdates"]
