#!/usr/bin/env python3
"""Export a Llama-style model from Hugging Face as a text model, with ExecuTorch's own exporter."""

import argparse
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401  (both register kernels)
import torch
import transformers
from executorch.examples.models.llama import export_llama_lib
from executorch.extension.llm.export.config.llm_config import LlmConfig
from omegaconf import OmegaConf

FOUR_BITS = [
    "quantization.qmode=8da4w",
    "quantization.group_size=32",
    "quantization.embedding_quantize='8,0'",
]

# Transformers' name for each part of a weight's name, and the exporter's.
PARTS = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "self_attn": "attention",
    **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"},
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def export_llama(
    model: transformers.LlamaForCausalLM,
    file: Path,
    context: int,
    chunk: int,
    settings: Sequence[str],
) -> None:
    """`settings` are the exporter's, as its command line takes them."""
    config = model.config
    weights = {
        re.sub(r"\w+", lambda part: PARTS.get(part[0], part[0]), name.removeprefix("model.")): value
        for name, value in model.state_dict().items()
    }
    sizes = {
        "vocab_size": config.vocab_size,
        "n_layers": config.num_hidden_layers,
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "use_hf_rope": True,
    }
    # An instruct model may name the end of a turn only in its settings for generation.
    named = (source.eos_token_id for source in (config, model.generation_config))
    stops = sorted({int(x) for ids in named if ids is not None for x in torch.tensor(ids).ravel()})
    constants = {"get_bos_id": config.bos_token_id, "get_eos_ids": stops}

    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, params = Path(scratch, "weights.pth"), Path(scratch, "params.json")
        torch.save(weights, checkpoint)
        params.write_text(json.dumps(sizes))
        common = {
            "base": {
                "model_class": "smollm2",
                "checkpoint": str(checkpoint),
                "params": str(params),
                "metadata": json.dumps(constants),
            },
            "model": {"use_kv_cache": True, "use_sdpa_with_kv_cache": True},
            "backend": {"xnnpack": {"enabled": True, "extended_ops": True}},
            "export": {
                "max_seq_length": chunk,
                "max_context_length": context,
                "output_name": str(file.resolve()),
            },
        }
        layers = OmegaConf.structured(LlmConfig), common, OmegaConf.from_dotlist(list(settings))
        export_llama_lib.export_llama(OmegaConf.to_object(OmegaConf.merge(*layers)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the program and its tokenizer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--f32", action="store_true", help="default: 4-bit weights")
    parser.add_argument("--context", type=int, default=2048, help="in tokens (default: 2048)")
    args = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if model.config.model_type != "llama" or model.config.rope_parameters["rope_type"] != "default":
        parser.error(f"{args.model} is not a Llama with plain rotary embeddings")
    if model.config.attention_bias or model.config.mlp_bias:
        parser.error(f"{args.model} has biases, which this script does not export")
    transformers.AutoTokenizer.from_pretrained(args.model).save_pretrained(args.folder)
    settings = [] if args.f32 else FOUR_BITS
    export_llama(model, args.folder / "model.pte", args.context, min(512, args.context), settings)


if __name__ == "__main__":
    main()
