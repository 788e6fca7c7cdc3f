"""FP8 as PyTorch computes it, and tiny checkpoints in the published formats."""

import re
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import SamplingParams
from tests.engines import TIGHT, id_prompt
from tests.tiny import edit_json, reference_model

# One size of each program.
SMALL = dict(TIGHT, max_num_seqs=4)
FP8 = dict(SMALL, quantization="fp8")
SCORED = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=0, prompt_logprobs=0)
PROMPTS = [id_prompt(5, seed) for seed in range(5)]
PRODUCT = re.compile(r"(?!.*visual).*\.layers\..*(_proj|_qkv|_z)(\.weight)?")


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def held_bits(llm):
    return [np.asarray(array).tobytes() for array in jax.tree.leaves(llm._engine.store.leaves)]


def stored(folder):
    return load_file(folder / "model.safetensors")


def rounded(x):
    """A torch tensor in FP8 and back, with a power of two as each row's scale."""
    import torch

    scale = 2 ** (x.detach().abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448).log2().ceil()
    exact = (x.detach() / scale).to(torch.float8_e4m3fn).float() * scale
    return exact + (x - x.detach())  # with the gradient of x


def is_product(name):
    return bool(PRODUCT.fullmatch(name))


def torch_logprobs(
    model, tokens, is_quantized=is_product, round_weights=True, changes=None, **model_inputs
):
    """Of each token but the first, with the inputs of the quantized products rounded.

    `changes` are added to the rounded weights.
    """
    import torch

    linear = torch.nn.functional.linear
    parameters = model.named_parameters()
    names = {weight.untyped_storage().data_ptr(): name for name, weight in parameters}
    factors = []

    def note_factor(norm, inputs):
        eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
        factors.append((inputs[0].detach().square().mean(-1, keepdim=True) + eps).rsqrt())

    def quantized(x, weight, bias=None):
        name = names.get(weight.untyped_storage().data_ptr(), "")
        if not is_quantized(name):
            return linear(x, weight, bias)
        # A norm's division is not rounded, except on the way to experts.
        follows_norm = re.search(r"\.(q|k|v|gate|up|in)_proj", name) and "expert" not in name
        factor = factors[-1] if follows_norm else 1
        weight = rounded(weight) if round_weights else weight
        weight = weight + changes[name] if changes else weight
        return linear(rounded(x / factor) * factor, weight, bias)

    norms = [module for name, module in model.named_modules() if name.endswith("layernorm")]
    hooks = [norm.register_forward_pre_hook(note_factor) for norm in norms]
    model.set_experts_implementation("eager")
    try:
        with mock.patch("torch.nn.functional.linear", quantized):
            logits = model(input_ids=torch.tensor([tokens]), **model_inputs).logits[0]
    finally:
        for hook in hooks:
            hook.remove()
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def scored(llm, **options):
    """Each prompt's tokens, with those drawn, and their logprobs."""
    results = []
    for output in llm.generate(PROMPTS, SCORED, use_tqdm=False, **options):
        (sample,) = output.outputs
        entries = [*output.prompt_logprobs[1:], *sample.logprobs]
        logprobs = [next(iter(entry.values())).logprob for entry in entries]
        results.append((output.prompt_token_ids + sample.token_ids, logprobs))
    return results


def gap(results, reference):
    """The median over sequences: in a few, float32's errors tip a value to the next one in FP8."""
    gaps = [np.abs(np.array(reference(tokens).tolist()) - found).max() for tokens, found in results]
    return np.median(gaps)


def assert_matches(results, folder, **rounding):
    model = reference_model(folder)
    assert gap(results, lambda tokens: torch_logprobs(model, tokens, **rounding)) < 1e-3
    assert gap(results, lambda tokens: torch_logprobs(model, tokens, lambda _: False)) > 1e-2


def qwen_settings(block, **more):
    return dict(quant_method="fp8", fmt="e4m3", weight_block_size=block, **more)


def compressed_settings(strategy, block=None, dynamic=True, **more):
    fp8 = dict(num_bits=8, type="float", symmetric=True)
    scheme = dict(
        targets=["Linear"],
        weights=dict(fp8, strategy=strategy, block_structure=block, dynamic=False),
        input_activations=dict(fp8, strategy="token" if dynamic else "tensor", dynamic=dynamic),
        output_activations=None,
    )
    groups = {"group_0": scheme}
    return dict(
        quant_method="compressed-tensors", format="float-quantized", config_groups=groups, **more
    )


def publish(original, folder, settings, block, is_quantized=is_product):
    """Writes `folder / "fp8"`, and its dequantized weights as `folder / "plain"`.

    None in `block` stands for a whole axis.
    """
    import torch
    from safetensors.torch import save_file

    is_qwens = settings["quant_method"] == "fp8"
    plain = {name: torch.tensor(tensor) for name, tensor in stored(original).items()}
    quantized = dict(plain)
    for name in filter(is_quantized, list(plain)):
        weight = plain[name]
        outputs, inputs = weight.shape[-2:]
        height = block[0] or outputs
        width = block[1] or inputs
        peaks = torch.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
        scales = (peaks / 448).to(torch.float32 if is_qwens else torch.bfloat16)
        spread = scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)
        spread = spread[..., :outputs, :inputs]
        quantized[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        plain[name] = quantized[name].float() * spread
        if block == (None, None):
            scales = scales.reshape(1)
            quantized[name.replace(".weight", ".input_scale")] = torch.ones(1)
        quantized[name + ("_scale_inv" if is_qwens else "_scale")] = scales
    for name, tensors in dict(fp8=quantized, plain=plain).items():
        shutil.copytree(original, folder / name)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    edit_json(folder / "fp8" / "config.json", quantization_config=settings)
    return folder / "fp8", folder / "plain"
