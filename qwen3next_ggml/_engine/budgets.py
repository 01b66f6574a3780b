"""What a model's scheduler may spend, from the model's sizes and the memory that is free."""

from .._base.containers import available_ram
from .._native import UNLIMITED, Context, Model, ModelInfo
from .branch import Limits
from .cache import PrefixCache
from .drafts import Costs
from .marks import SHORT_CHAT_MARKS
from .placement import devices
from .scheduler import Scheduler

MOST_CACHE_BYTES = 16 << 30  # by default
SPARE_TOKENS = 1024  # in the pages that a conversation has begun
FEWEST_TOKENS = 4096  # of a context that is left to us

# A step that reads a prompt multiplies this many bytes of weights by tokens in a tenth of a second
# on a large GPU, which is how long the streams beside it pause.
GPU_PIECE_WORK = 12e12
CPU_PIECE_TOKENS = 128


def open_scheduler(
    model: Model, limits: Limits, n_threads: int, n_parallel: int, cache_bytes: int | None
) -> Scheduler:
    """By default the cache has room for at least one conversation of the model's full length."""
    info = model.info
    states = (SHORT_CHAT_MARKS + 1) * info.state_bytes
    conversation = states + (limits.n_ctx + SPARE_TOKENS) * info.kv_bytes_per_token
    if cache_bytes is None:
        cache_bytes = max(min(_free_ram(info) // 4, MOST_CACHE_BYTES), conversation)
    pool_bytes, spare_bytes = device_budgets(info, conversation)
    # The system rarely refuses RAM that it does not have. It ends the process when that is used.
    ram_bytes = max(available_ram() * 9 // 10, 2 * conversation)
    context = Context(model, n_threads, pool_bytes, ram_bytes)
    cache = PrefixCache(context, cache_bytes, spare_bytes)
    return Scheduler(context, cache, n_parallel, _piece_tokens(info, limits.n_ubatch))


def device_budgets(info: ModelInfo, conversation_bytes: int) -> tuple[int, int]:
    """The bytes that sequences may take on the devices, and up to which idle ones may stay."""
    gpus = set(info.devices.split(",")) - {"cpu"}
    if not gpus:  # more would displace the weights
        pool = max(_free_ram(info), 2 * conversation_bytes)
        return pool, pool
    # Half of a GPU's free memory is left to the steps' scratch, and to other programs.
    free = [device.free_bytes for device in devices() if device.name in gpus]
    spare = len(free) * min(free, default=0) // 2
    # An expert cache leaves none free, but gives way.
    return UNLIMITED, max(spare, min(conversation_bytes, info.moe_cache_bytes // 4))


def longest_context(info: ModelInfo) -> int:
    """The most tokens that one sequence has room for, up to the trained length."""
    fits = info.n_ctx_fit
    if in_ram := info.kv_bytes_per_token * max(info.n_layer - info.n_gpu_layers, 0) // info.n_layer:
        fits = min(fits, _free_ram(info) * 3 // 4 // in_ram)
    return min(max(fits // SPARE_TOKENS * SPARE_TOKENS, FEWEST_TOKENS), info.n_ctx_train)


def _free_ram(info: ModelInfo) -> int:
    """The system counts mapped weights as memory that it could free."""
    share_in_ram = max(info.n_cpu_moe, info.n_layer - info.n_gpu_layers) / info.n_layer
    share_in_ram -= info.moe_cache_bytes / info.weight_bytes
    return max(int(available_ram() - share_in_ram * info.weight_bytes), 0)


def _piece_tokens(info: ModelInfo, n_ubatch: int) -> int:
    """How much of a prompt a step reads while other requests are decoding."""
    if info.n_gpu_layers < info.n_layer:
        return CPU_PIECE_TOKENS
    if info.n_cpu_moe:  # the experts' upload takes as long for any number
        return n_ubatch
    return max(round(GPU_PIECE_WORK / info.weight_bytes_per_token / 128), 1) * 128


def step_costs(info: ModelInfo, kernels: str, n_threads: int) -> Costs:
    """Further rows cost their arithmetic, and the experts that the first did not choose."""
    experts = info.expert_bytes_per_token / info.weight_bytes_per_token
    prediction = info.draft_bytes / info.weight_bytes_per_token
    if info.n_cpu_moe:  # RAM is about ten times slower, and holds that share of the experts
        # A cache misses about half as often as its size says.
        share = info.n_cpu_moe / info.n_layer - info.moe_cache_bytes / info.expert_bytes
        in_ram = 10 * experts * max(share, 0) / (2 if info.moe_cache_bytes else 1)
        return Costs(0.05, 0.05 + 0.85 * in_ram / (1 + in_ram), prediction / (1 + in_ram))
    if kernels == "auto" and info.devices.startswith("cuda"):
        return Costs(0.2, 0.03 + 0.8 * experts, 0.02 + prediction)
    if info.devices.startswith("vulkan"):  # ggml's products take twice as long for four rows
        return Costs(0.2, 0.25 + 0.6 * experts, 0.02 + prediction)
    # A few cores with AVX2 are bound by arithmetic from the second row on.
    row = max(0.1, 0.5 / max(n_threads, 2) if info.n_gpu_layers < info.n_layer else 0)
    return Costs(0.05, row + 0.8 * experts, 0.02 + prediction)
