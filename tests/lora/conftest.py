import pytest

from tests.engines import TIGHT
from tests.lora.reference import Adapted
from tests.tiny import make_checkpoint

# One size of each program but `forward`. The masks' tests share it, and so its programs.
OPTIONS = dict(
    TIGHT,
    max_num_seqs=4,
    enable_lora=True,
    max_loras=2,
    max_lora_rank=6,
    max_cpu_loras=3,
    return_sampling_mask=True,
    logprobs_mode="processed_logprobs",
)


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("base"), attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="package")
def adapters(base, tmp_path_factory):
    kinds = [
        dict(),
        dict(r=6, use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"1.mlp.up_proj": 3}),
        dict(r=1, target_modules=["k_proj", "down_proj"]),
    ]
    return [
        Adapted(base, tmp_path_factory.mktemp("adapter"), seed, **settings)
        for seed, settings in enumerate(kinds, start=1)
    ]


@pytest.fixture
def llm(borrow, base):
    llm = borrow(base, **OPTIONS)
    for lora_id in llm.llm_engine.list_loras():
        llm.llm_engine.remove_lora(lora_id)
    return llm
