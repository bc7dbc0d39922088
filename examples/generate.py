"""Answer a prompt with SmolLM2 on packed weights. It needs transformers, and downloads the model once.

python examples/generate.py "Why is the sky blue?" --precision int8
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import matloom

PRECISIONS = ["float32", "float16", "bfloat16", "float8_e4m3fn", "int8", "int4"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Explain in two sentences what a matrix is.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--precision", default="int8", choices=[*PRECISIONS, "plain"], help="plain: no matloom"
    )
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("it takes a prompt, and at least one token")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.precision != "plain":
        matloom.torch.accelerate(model, options.precision)

    text = options.prompt
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(text, return_tensors="pt", add_special_tokens=not tokenizer.chat_template)
    model.generate(**inputs, max_new_tokens=2)  # Kernels compile on first use.
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False, streamer=streamer)
    count = output.shape[1] - inputs.input_ids.shape[1]
    print(f"\n{count} tokens at {count / (time.perf_counter() - start):.1f} a second ({options.precision})")


if __name__ == "__main__":
    main()
