#!/usr/bin/env python3
"""Write the text models beside this script. Needs the packages in models/requirements.txt.

All are one small Llama with seeded random weights, in the forms that ExecuTorch's own exporter
gives. Expected tokens come from Transformers, and expected logits from the ExecuTorch runtime.
"""

import argparse
import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from executorch.runtime import Runtime

sys.path.append(str(Path(__file__).parent.parent / "fixtures"))
sys.path.append(str(Path(__file__).parent.parent.parent / "models"))

from export_text import FOUR_BITS, export_llama
from fixture import Call, write_case

HERE = Path(__file__).parent
VOCABULARY, CONTEXT, CHUNK, NEW_TOKENS = 320, 320, 64, 64
START, STOP = 1, 2

# The two likeliest tokens must be this far apart, so that rounding can't change a greedy choice.
LEAST_MARGIN = 0.005

# Each form's settings for the exporter, and how far its logits may be from ExecuTorch's.
FORMS = {
    "f32": ([], 1e-3),
    "8da4w": (FOUR_BITS, 0.5),
    "masked": (["model.use_sdpa_with_kv_cache=false", "debug.generate_full_logits=true"], 1e-3),
    "static": (["model.use_sdpa_with_kv_cache=false", "model.enable_dynamic_shape=false"], 1e-3),
    "int8-cache": ([*FOUR_BITS, "model.quantize_kv_cache=true"], 0.5),
    "window": ([f"model.local_global_attention=[{CHUNK},0]"], 1e-3),
}

TEMPLATE = (
    "{% for turn in messages %}<|open|>{{ turn.role }}\n{{ turn.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
STORY = (
    "The heron stood in the river and waited for the rain to end. Then it opened its wings, rose "
    "over the reeds and the wet stones, and went north to the other herons at the edge of the sea."
)
PROMPTS = [
    "A",
    "The heron",
    "Count: 1, 2, 3,",
    "Über den Fluß, 川を渡る 🪶",
    "fn main() {\n    ",
    "Then it opened its wings, rose over the reeds and",
    STORY,
]
CHATS = [
    [{"role": "user", "content": "Where is the heron?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it raining?"}],
]


def write_tokenizer(folder: Path) -> None:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|pad|>", "<|open|>", "<|close|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([STORY], trainer)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|open|>",
        "eos_token": "<|close|>",
        "pad_token": "<|pad|>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1) + "\n")


def random_model(seed: int) -> transformers.LlamaForCausalLM:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        rms_norm_eps=1e-5,
        bos_token_id=START,
        eos_token_id=STOP,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    torch.manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.uniform_(0.7, 1.3)
        else:
            weight.normal_(
                0, {"model.embed_tokens.weight": 1, "lm_head.weight": 0.5}.get(name, 0.16)
            )
    return model


def greedy(model: transformers.LlamaForCausalLM, prompt: list[int]) -> list[int] | None:
    """The next tokens, which go on past a stop token. None if a choice was close."""
    tokens, cache = torch.tensor([prompt]), None
    chosen: list[int] = []
    while len(chosen) < NEW_TOKENS:
        output = model(tokens, past_key_values=cache, use_cache=True)
        best = output.logits[0, -1].topk(2)
        if best.values[0] - best.values[1] < LEAST_MARGIN:
            return None
        tokens, cache = best.indices[None, :1], output.past_key_values
        chosen.append(int(tokens))
    return chosen


def choose_model(prompts: list[list[int]]) -> tuple[transformers.LlamaForCausalLM, list[list[int]]]:
    """The first seed with no close choice, whose last answer stops midway but not its first."""
    for seed in range(1000):
        model = random_model(seed)
        last = greedy(model, prompts[-1])
        if last is None or STOP not in last or last.index(STOP) < 8:
            continue
        answers = [answer for prompt in prompts if (answer := greedy(model, prompt))]
        if len(answers) == len(prompts) and STOP not in answers[0]:
            return model, answers
    raise SystemExit("no seed gives clear choices")


def record(folder: Path, tokens: list[int], atol: float) -> None:
    method = Runtime.get().load_program(folder / "model.pte").load_method("forward")
    lengths = [1] * 6 if folder.name == "static" else [5, 1, 1, 3, 1]
    calls, position = [], 0
    for length in lengths:
        inputs = [torch.tensor([tokens[position : position + length]]), torch.tensor([position])]
        calls.append(Call("forward", inputs, [method.execute(inputs)[0].clone()]))
        position += length
    write_case(folder, f"A small Llama, {folder.name}", calls)
    case = json.loads((folder / "case.json").read_text()) | {"atol": atol, "stateful": True}
    (folder / "case.json").write_text(json.dumps(case) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", metavar="FORM", help=f"default: {', '.join(FORMS)}")
    forms = parser.parse_args().forms or list(FORMS)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    for form in forms:
        (HERE / form).mkdir(exist_ok=True)
        write_tokenizer(HERE / form)
    tokenizer = transformers.AutoTokenizer.from_pretrained(HERE / forms[0])
    cases: list[dict[str, object]] = [{"prompt": prompt} for prompt in PROMPTS]
    for chat in CHATS:
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        cases.append({"messages": chat, "prompt": text})
    prompts = [tokenizer(case["prompt"])["input_ids"] for case in cases]

    model, answers = choose_model(prompts)
    for case, prompt, answer in zip(cases, prompts, answers, strict=True):
        said = answer[: answer.index(STOP)] if STOP in answer else answer
        text = tokenizer.decode(said, skip_special_tokens=True)
        case |= {"prompt_tokens": prompt, "tokens": answer, "text": text, "stops": STOP in answer}
    lines = ",\n".join(json.dumps(case) for case in cases)
    (HERE / "greedy.json").write_text(f"[\n{lines}\n]\n")

    for form in forms:
        settings, atol = FORMS[form]
        export_llama(model, HERE / form / "model.pte", CONTEXT, CHUNK, settings)
        record(HERE / form, prompts[PROMPTS.index(STORY)], atol)
        print("wrote", form, flush=True)


if __name__ == "__main__":
    main()
