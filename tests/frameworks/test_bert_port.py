"""The manual's port of a TF1 BERT, judged by transformers and by the original's arithmetic."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tffs import checkpoint

EXAMPLE = Path(__file__).parents[2] / "examples" / "bert_to_transformers.py"
HEADS = 2


def original_outputs(w, tokens, segments):
    """The forward pass of google-research/bert, on the checkpoint's own names and layout."""

    def dense(x, scope):
        return x @ w[f"{scope}/kernel"] + w[f"{scope}/bias"]

    def norm(x, scope):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * w[f"{scope}/LayerNorm/gamma"] + w[f"{scope}/LayerNorm/beta"]

    def gelu(x):
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    words = w["bert/embeddings/word_embeddings"]
    x = words[tokens] + w["bert/embeddings/token_type_embeddings"][segments]
    x = norm(x + w["bert/embeddings/position_embeddings"][: len(tokens)], "bert/embeddings")
    for layer in "bert/encoder/layer_0", "bert/encoder/layer_1":
        q, k, v = (
            dense(x, f"{layer}/attention/self/{name}").reshape(len(x), HEADS, -1).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        scores = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1]))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = norm(x + dense(mixed, f"{layer}/attention/output/dense"), f"{layer}/attention/output")
        wide = gelu(dense(x, f"{layer}/intermediate/dense"))
        x = norm(x + dense(wide, f"{layer}/output/dense"), f"{layer}/output")
    pooled = np.tanh(dense(x[0], "bert/pooler/dense"))
    x = norm(gelu(dense(x, "cls/predictions/transform/dense")), "cls/predictions/transform")
    return (
        x @ words.T + w["cls/predictions/output_bias"],
        w["cls/seq_relationship/output_weights"] @ pooled + w["cls/seq_relationship/output_bias"],
    )


@pytest.mark.parametrize("is_redrawn", [False, True])
def test_transformers_loads_the_port_and_computes_the_same(corpus, tmp_path, is_redrawn):
    import torch
    import transformers

    source = str(corpus / "v2-bert-tf1" / "bert_model.ckpt")
    if is_redrawn:  # The real weights are near their initial values, which would hide a mix-up.
        draw = np.random.default_rng(0).standard_normal
        redraw = {"^bert|^cls": lambda _name, old: draw(old.shape, np.float32) / 2}
        edited = checkpoint.edit(source, tmp_path / "m", strip_optimizer=True, transform=redraw)
        source = edited.written.path
    weights = {name: value.astype(np.float64) for name, value in checkpoint.load(source).items()}
    config = {
        "vocab_size": 15,
        "hidden_size": 4,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "intermediate_size": 16,
        "hidden_act": "gelu",
        "max_position_embeddings": len(weights["bert/embeddings/position_embeddings"]),
    }
    (tmp_path / "bert_config.json").write_text(json.dumps(config))
    arguments = source, tmp_path / "bert_config.json", tmp_path / "out"
    subprocess.run([sys.executable, EXAMPLE, *arguments], check=True)

    model, report = transformers.BertForPreTraining.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values()), report
    tokens, segments = [2, 7, 14, 3, 9], [0, 0, 0, 1, 1]
    with torch.no_grad():
        found = model(torch.tensor([tokens]), token_type_ids=torch.tensor([segments]))
    for ours, theirs in zip(found[:2], original_outputs(weights, tokens, segments), strict=True):
        np.testing.assert_allclose(ours[0], theirs, atol=5e-6)
