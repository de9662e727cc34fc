"""Tiny wav2vec 2.0, HuBERT and WavLM networks with random weights."""

import torch

WIDTH = 16


def create_network(model_type, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(
        model_type,
        hidden_size=WIDTH,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=[8] * 7,
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.2,
        **settings,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return transformers.AutoModel.from_config(config).requires_grad_(False).eval()


def save_network(network, directory):
    network.save_pretrained(directory)
    return str(directory)
