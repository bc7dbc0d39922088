"""Answer a prompt with SmolLM2 split over several ranks. It needs transformers, and downloads the model once.

torchrun --standalone --nproc-per-node 2 examples/generate_parallel.py "Why is the sky blue?"
"""

import argparse
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from generate import PRECISIONS
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import matloom


def layer_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for name, tensor in model.state_dict().items() if "_proj." in name)


def answer(options: argparse.Namespace) -> None:
    mesh = init_device_mesh(options.device, (dist.get_world_size(),))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    matloom.torch.shard(model, mesh, options.precision)
    held = [0] * mesh.size()
    dist.all_gather_object(held, layer_bytes(model))

    text = options.prompt
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
    inputs = tokenizer(text, return_tensors="pt", add_special_tokens=not tokenizer.chat_template).to(
        model.device
    )
    # Every rank computes the same logits and so picks the same tokens. To sample, give all the same seed.
    model.generate(**inputs, max_new_tokens=2, do_sample=False)  # Kernels compile on first use.
    speaks = dist.get_rank() == 0
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if speaks else None
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False, streamer=streamer)
    count, seconds = output.shape[1] - inputs.input_ids.shape[1], time.perf_counter() - start
    if speaks:
        print(f"\n{count} tokens at {count / seconds:.1f} a second ({options.precision})")
        print("MB of the split layers on each rank:", ", ".join(f"{each / 1e6:.1f}" for each in held))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Explain in two sentences what a matrix is.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8", choices=PRECISIONS)
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args(arguments)
    if options.tokens < 1 or not options.prompt or "RANK" not in os.environ:
        parser.error("it is started by torchrun, and takes a prompt and at least one token")

    dist.init_process_group("nccl" if options.device == "cuda" else "gloo", timeout=timedelta(minutes=10))
    torch.set_num_threads(matloom.get_threads())  # This rank's share of the machine's cores.
    try:
        answer(options)
    except (ValueError, OSError) as error:
        print(f"rank {dist.get_rank()}: {error}", file=sys.stderr)
        return 2
    finally:
        dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
