"""A random two-layer Llama over characters, for llama-server."""

import gguf
import numpy as np

WIDTH, HEADS, LAYERS = 64, 2, 2
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def write(path):
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)

    special = ["<unk>", "<s>", "</s>"]
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    letters = ["\u2581", *map(chr, range(33, 127))]
    tokens = special + single_bytes + letters
    kinds = [gguf.TokenType.CONTROL] * len(special) + [gguf.TokenType.BYTE] * len(single_bytes)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * len(letters))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHAT_TEMPLATE)

    def matrix(rows):
        return rng.normal(0, 0.2, (rows, WIDTH)).astype(np.float32)

    output = matrix(len(tokens))
    output[: -len(letters)] = 0
    output[: -len(letters), 0] = -2  # Like a trained model, it seldom writes part of a character.
    embeddings = matrix(len(tokens))
    embeddings[:, 0] = 5
    writer.add_tensor("token_embd.weight", embeddings)
    writer.add_tensor("output.weight", output)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(LAYERS):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", matrix(WIDTH))
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
