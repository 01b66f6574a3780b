import sys

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml import _native
from qwen3next_ggml._engine import placement


@pytest.fixture
def machine(monkeypatch):
    """Gives the machine these devices, beside its CPU."""

    def install(*names, tuned="cuda"):
        gpus = [qn.Device(n, n.upper().replace(":", ""), "", tuned, 1, 1) for n in names]
        monkeypatch.setattr(
            _native, "devices", lambda: [qn.Device("cpu", "CPU", "", "", 1, 1), *gpus]
        )

    return install


def test_device_lists(machine):
    machine("cuda:0", "cuda:1", "vulkan:0")
    assert placement.device_list("CUDA1, cuda:0") == ["cuda:1", "cuda:0"]
    assert placement.device_list("none") == ["cpu"]
    assert placement.device_list("auto", "a:1,b:2") == ["rpc:a:1", "rpc:b:2", "cuda:0", "cuda:1"]
    machine()
    assert placement.device_list("auto", ["a:1"]) == ["rpc:a:1"]
    assert placement.device_list(["cpu"], ["a:1"]) == ["rpc:a:1", "cpu"]


def test_the_micro_batch_suits_the_device(machine):
    machine("cuda:0")
    assert placement.default_ubatch(["cpu"], experts_in_ram=True) == 512
    assert placement.default_ubatch(["auto"], experts_in_ram=False) == 2048
    assert placement.default_ubatch(["cuda"], experts_in_ram=True) == 4096


def test_cuda_without_our_kernels_is_reported_once(machine, caplog):
    placement._warn_of_missing_cuda_kernels.cache_clear()
    machine("cuda:0")
    qn.devices()
    assert not caplog.messages
    machine("cuda:0", tuned="")
    qn.devices()
    placement.device_list("auto")
    assert ["pip cache remove" in message for message in caplog.messages] == [True]


def test_a_missing_back_end_gets_a_command_that_can_be_pasted(light_path):
    absent = "hip" if sys.platform == "darwin" else "metal"
    with pytest.raises(qn.DeviceError, match=r"\n +pip cache remove"):
        qn.Model(light_path, absent)


def test_the_cpus_free_memory_is_measured():
    (cpu,) = (device for device in qn.devices() if device.name == "cpu")
    assert 0 < cpu.free_bytes < cpu.total_bytes
