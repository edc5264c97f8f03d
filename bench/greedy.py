#!/usr/bin/env python3
"""Check that an f32 text model writes what Transformers does, alone and with eight at once."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

from serving import serve

NEW_TOKENS = 64
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that tests whether a number is prime.",
    "Tell a story about a heron.",
    "Explain the rules of chess to a child.",
    "Décris la ville de Paris en quelques phrases.",
    "List ten animals, each with an emoji.",
    "What caused the fall of the Roman Empire?",
    "Summarize this: " + "The river rose in the night, and the village moved uphill. " * 25,
]


def by_transformers(name: str) -> list[tuple[str, int]]:
    """Each answer, and its number of tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    answers = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        whole = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        tokens = whole[0, inputs["input_ids"].shape[1] :]
        # The limit can fall within a character, and the server sends only whole ones.
        text = tokenizer.decode(tokens, skip_special_tokens=True).removesuffix("\ufffd")
        answers.append((text, len(tokens)))
    return answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, metavar="BINARY", help="a release build of pteron")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="from models/export_text.py")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its source")
    parser.add_argument("--quantized", action="store_true", help="leave Transformers out")
    arguments = parser.parse_args()

    with serve(arguments.binary, arguments.folder / "model.pte") as server:
        (model,) = server.client.get_model_repository_index().models

        def ask(question: str) -> tuple[str, int]:
            command = [arguments.binary.resolve(), "generate", model.name, question, "--json", "-q"]
            command += [f"--server=http://{server.address}", f"--max-new-tokens={NEW_TOKENS}"]
            answer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            return answer["text"], answer["generated_tokens"]

        alone = [ask(question) for question in QUESTIONS]
        with ThreadPoolExecutor(len(QUESTIONS)) as pool:
            others = {"eight at once": list(pool.map(ask, QUESTIONS))}
    if not arguments.quantized:
        others["Transformers"] = by_transformers(arguments.model)

    print(f"Alone, the answers have {[count for _, count in alone]} tokens.")
    for name, answers in others.items():
        differing = [pair for pair in zip(alone, answers, strict=True) if pair[0] != pair[1]]
        print(f"{len(alone) - len(differing)} of {len(alone)} equal those of {name}.")
        for ours, theirs in differing:
            print(f"  {ours!r}\n  {theirs!r}")
    return int(any(answers != alone for answers in others.values()))


if __name__ == "__main__":
    sys.exit(main())
