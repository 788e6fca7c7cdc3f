"""What veRL needs to train without a GPU: a platform, and a reward. Ray is told of fake cards."""

import contextlib
import types

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def nothing(*_, **__):
    return 0


device = types.SimpleNamespace(
    **{name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
    empty_cache=nothing,
    memory_allocated=nothing,
    memory_reserved=nothing,
    max_memory_allocated=nothing,
    max_memory_reserved=nothing,
    reset_peak_memory_stats=nothing,
    manual_seed=nothing,
    mem_get_info=lambda *_: (1, 1),
    get_device_name=lambda *_: "CPU",
)


@PlatformRegistry.register(platform="cpu")
class CPU(PlatformCUDA):
    device_name = "cpu"
    device_module = device
    set_device = synchronize = empty_cache = set_allocator_settings = nothing
    manual_seed = manual_seed_all = nothing

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()


# veRL names a backend for the CPU and one for the device, and PyTorch refuses the repeat.
_init_process_group = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend=None, **options: _init_process_group(
    "gloo", **options
)


def reward(solution_str, **_):
    return sum(map(ord, solution_str)) % 100 / 100
