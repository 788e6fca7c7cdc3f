import numpy as np
import pytest

from jaxserve import LLM, EngineAsleepError
from tests.engines import ROOMY
from tests.tiny import make_checkpoint
from tests.trainer.conftest import EMBEDDING, VALUES, assert_serves, make_adapter, run, stored

MODULE = f"base_model.model.{VALUES.removesuffix('.weight')}"
A, B = f"{MODULE}.lora_A.weight", f"{MODULE}.lora_B.weight"
PLAIN = {A: np.ones((2, 64)), B: np.ones((32, 2))}


@pytest.mark.parametrize(
    "settings",
    [
        dict(),
        dict(use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"1.mlp.up_proj": 30}),
        dict(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    ],
)
def test_an_adapter_gives_what_peft_s_own_merge_gives(llm, old, tmp_path, settings):
    from peft import get_peft_model_state_dict

    from jaxserve.integrations.trl import merged_weights

    adapted = make_adapter(old, **settings)
    adapted.save_pretrained(tmp_path / "adapter")
    config, saved = adapted.active_peft_config, get_peft_model_state_dict(adapted)
    live = {name: tensor for name, tensor in adapted.named_parameters() if tensor.requires_grad}
    in_the_trainer = dict(merged_weights(adapted))
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    for adapter in ([tmp_path / "adapter"], [saved, config], [live, config.to_dict()]):
        llm.merge_lora(*adapter)
        assert_serves(llm, tmp_path / "merged")
        llm.merge_lora(None)
        assert_serves(llm, old)
    llm.load_weights(in_the_trainer)
    assert_serves(llm, tmp_path / "merged")


def test_bfloat16_weights_do_not_drift_and_a_new_adapter_replaces_the_last(old):
    rng = np.random.default_rng(0)
    with LLM(old, devices="cpu", dtype="bfloat16", **ROOMY) as llm:
        base = llm.get_weights()
        for layer in range(20):
            name = VALUES.replace(".0.", f".{layer % 2}.")
            a, b = (rng.standard_normal(shape, np.float32) for shape in ((2, 64), (32, 2)))
            factors = {name.replace("weight", "lora_A.weight"): a}
            factors[name.replace("weight", "lora_B.weight")] = b
            llm.merge_lora(factors, {"lora_alpha": 2})
            llm.sleep()
            llm.wake_up()
        expected = (b @ a + base[name].astype(np.float32)).astype(base[name].dtype)
        np.testing.assert_equal(llm.get_weights(), base | {name: expected})
        llm.merge_lora(None)
        np.testing.assert_equal(llm.get_weights(), base)


def test_a_loaded_tensor_is_the_new_base(llm, new):
    llm.merge_lora(PLAIN, {"lora_alpha": 1})
    llm.load_weights(new)
    llm.merge_lora(PLAIN, {"lora_alpha": 3})
    np.testing.assert_allclose(llm.get_weights()[VALUES], stored(new)[VALUES] + 3)


def test_an_adapter_mends_a_failed_merge_but_not_a_half_loaded_base(llm, old, new, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm._engine.store, "write", lambda *_: 1 / 0)
        llm.merge_lora(PLAIN, {"lora_alpha": 1})
    with pytest.raises(EngineAsleepError, match="call merge_lora again"):
        run(llm)
    llm.merge_lora(None)
    assert_serves(llm, old)

    with pytest.raises(ValueError, match="pairs"):
        llm.load_weights(iter([(EMBEDDING, stored(new)[EMBEDDING]), None]))
    llm.merge_lora(PLAIN, {"lora_alpha": 1})
    with pytest.raises(EngineAsleepError, match="call load_weights again"):
        run(llm)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_an_adapter_may_train_a_tied_table_only_if_it_keeps_it_tied(tmp_path):
    from peft import get_peft_model_state_dict

    base = make_checkpoint(tmp_path / "base", "qwen2", tie_word_embeddings=True)
    with LLM(base, devices="cpu", **ROOMY) as llm:
        for trained in (["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]):
            apart = make_adapter(base, modules_to_save=trained)
            with pytest.raises(ValueError, match="ensure_weight_tying"):
                llm.merge_lora(get_peft_model_state_dict(apart), apart.active_peft_config)
        tied = make_adapter(base, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
        llm.merge_lora(get_peft_model_state_dict(tied), tied.active_peft_config)
        found = llm.get_weights()
    for name, tensor in tied.merge_and_unload().named_parameters():
        np.testing.assert_allclose(found[name], tensor.detach(), atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "adapter, config, message",
    [
        (PLAIN, None, "config must be"),
        (PLAIN, {"r": 2}, "lora_alpha"),
        (PLAIN, {"lora_alpha": 1, "use_dora": True}, "use_dora"),
        (PLAIN, {"lora_alpha": 1, "init_lora_weights": "pissa_niter_4"}, "changes the base"),
        (PLAIN, {"lora_alpha": 1, "peft_type": "IA3"}, "peft_type"),
        ({A: PLAIN[A]}, {"lora_alpha": 1}, "v_proj must have a lora_A and a lora_B"),
        (PLAIN | {B: np.ones((31, 2))}, {"lora_alpha": 1}, r"v_proj.weight' has shape \(31, 64\)"),
        (PLAIN | {"x.lora_embedding_A": np.ones(1)}, {"lora_alpha": 1}, "x.lora_embedding_A"),
        ("/absent", None, "adapter_config.json"),
    ],
)
def test_a_bad_adapter_is_explained_and_changes_nothing(llm, old, adapter, config, message):
    with pytest.raises(ValueError, match=message):
        llm.merge_lora(adapter, config)
    assert_serves(llm, old)
