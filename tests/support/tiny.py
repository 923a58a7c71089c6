"""Random models, small enough to build in each test run."""

import tokenizers
import torch
import transformers

END = 1


def save_tokenizer(folder):
    """One token for each byte, so that most characters outside ASCII take several."""
    alphabet = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: index for index, name in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)


def save_decoder(folder, family="llama", dtype=torch.float32, **overrides):
    shape = {
        "vocab_size": 258,
        "hidden_size": 72,  # these are no multiples of a panel, on purpose
        "intermediate_size": 100,
        "head_dim": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": 0,
        "eos_token_id": END,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **shape | overrides)
    )
    with torch.no_grad():
        for parameter in model.parameters():  # or biases would all be 0, and norms all 1
            parameter += 0.15 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return folder
