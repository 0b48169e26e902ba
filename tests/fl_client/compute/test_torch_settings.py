"""PyTorch's process-wide settings, over one run after another. No GPU is needed."""

import asyncio

import pytest
import torch

from fedkeel import App
from fedkeel.settings.config_file import validate
from fl_client.compute import torch_settings
from fl_client.compute.torch_settings import configure, follow_apps_precision
from fl_client.compute.trainer_pool import TrainerPool

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
cudnn = torch.backends.cudnn


def recipe(deterministic=False, batch=256):
    rules = {"deterministic": deterministic, "roster": 10}
    tables = {"model": {"name": "app"}, "round": rules, "training": {"batch_size": batch}}
    return validate(tables, "the test")


@pytest.fixture(autouse=True)
def a_new_process_with_three_threads(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch_settings, "cores", lambda: 8)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    torch_settings._before_any_run.cache_clear()
    yield
    torch_settings._before_any_run.cache_clear()
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)
    torch.backends.fp32_precision, cudnn.allow_tf32, cudnn.benchmark = "none", True, False


def in_a_run(settings, look, model=lambda setup: torch.nn.Linear(2, 2)):
    pool = TrainerPool(settings, App(model=model), CPU, None, 1)
    try:
        return asyncio.run(pool.use(lambda trainer: look()))
    finally:
        pool.close()


def test_a_run_does_not_inherit_the_last_ones_threads():
    runs = recipe(deterministic=True), recipe(), recipe(batch=2), recipe()
    assert [in_a_run(run, torch.get_num_threads) for run in runs] == [1, 3, 1, 3]


def test_threads_keep_within_a_cpu_quota(monkeypatch):
    monkeypatch.setattr(torch_settings, "cores", lambda: 2)
    assert in_a_run(recipe(), torch.get_num_threads) == 2


def test_a_run_does_not_inherit_the_last_ones_determinism():
    cudnn.benchmark = True  # As an app may set it when it is imported.
    for deterministic in (True, False):
        configure(recipe(deterministic), CUDA, None)
        assert torch.are_deterministic_algorithms_enabled() == deterministic
        assert cudnn.benchmark != deterministic


@pytest.mark.parametrize(
    ("owner", "name", "value", "is_tf32"),
    [
        (cudnn, "enabled", True, False),  # The app says nothing about it.
        (cudnn, "allow_tf32", True, True),
        (cudnn.conv, "fp32_precision", "tf32", True),
        (cudnn.conv, "fp32_precision", "ieee", False),
        (torch.backends, "fp32_precision", "tf32", True),
        (torch.backends, "fp32_precision", "ieee", False),
    ],
)
def test_an_app_may_choose_tf32_by_either_of_pytorchs_flags(owner, name, value, is_tf32):
    configure(recipe(), CUDA, None)
    setattr(owner, name, value)
    follow_apps_precision()
    assert (cudnn.conv.fp32_precision == "tf32") == is_tf32
    assert cudnn.allow_tf32 == is_tf32  # Reading it raises if the two flags disagree.


def test_the_flag_that_an_apps_model_function_sets_is_followed():
    def model(setup):
        cudnn.conv.fp32_precision = "tf32"
        return torch.nn.Linear(2, 2)

    configure(recipe(), CUDA, None)
    assert in_a_run(recipe(), lambda: cudnn.allow_tf32, model)


def test_bmm_needs_no_compiler_on_cuda():
    def is_overridden():
        kernels = torch._C._dispatch_dump("aten::bmm").splitlines()
        return any(line.startswith("CUDA:") and "_native" in line for line in kernels)

    native = pytest.importorskip("torch.backends.python_native")
    native.triton.enable()
    if not is_overridden():
        pytest.skip("this build of PyTorch has no bmm for Triton")
    configure(recipe(), CUDA, None)
    assert not is_overridden()
