import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from jaxserve.text.codec import Codec
from tests.chats import save_chat_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_tokenizer(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token="<s>", eos_token="</s>")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def smol():
    return Codec.load(SMOL)


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    """One token a word, and no decoder."""
    vocab = {"<s>": 0, "</s>": 1, "<unk>": 2} | {f"t{i}": i for i in range(3, 100)}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Codec.load(save_tokenizer(tokenizer, tmp_path_factory.mktemp("words")))


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    """Llama 2's pipeline: a space before every text, and bytes for what the pieces lack."""
    merges = [("h", "i"), ("▁", "hi"), ("▁", "a"), ("▁", "▁")]
    names = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ahi"]
    names += [left + right for left, right in merges]
    vocab = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return Codec.load(save_tokenizer(tokenizer, tmp_path_factory.mktemp("pieces")))


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    """One token a byte, and one for each marker of reasoning and tool calls."""
    return Codec.load(save_chat_tokenizer(tmp_path_factory.mktemp("marked")))


@pytest.fixture(scope="session")
def unmarked(tmp_path_factory):
    """The same, but Qwen's markers take several tokens."""
    return Codec.load(save_chat_tokenizer(tmp_path_factory.mktemp("unmarked"), ordinary=()))
