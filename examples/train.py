"""Train one small transformer in float32, in bfloat16, and in float16 with loss scaling.

python examples/train.py --steps 100
"""

import argparse
import time
from contextlib import nullcontext

import torch
from small_transformer import Size, batch, loss_of, transformer

import matloom

SEQUENCES = 8
RUNS = {
    "plain float32": (torch.float32, False),
    "float32": (torch.float32, True),
    "bfloat16": (torch.bfloat16, True),
    "float16": (torch.float16, True),
}


def train(size: Size, dtype: torch.dtype, accelerated: bool, steps: int) -> tuple[list[float], float]:
    """Each step's loss, and the seconds that all took."""
    model = transformer(size)
    if accelerated:
        matloom.torch.accelerate(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    # Small gradients vanish in float16 unless the loss is scaled up first.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12, enabled=dtype == torch.float16)
    losses, start = [], time.perf_counter()
    # `accelerate` takes the layers, and `enabled` the attention that the model's own code calls.
    with matloom.torch.enabled() if accelerated else nullcontext():
        for step in range(steps):
            inputs, targets = batch(step, SEQUENCES, size.context)
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                loss = loss_of(model(inputs), targets)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
    return losses, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--width", type=int, default=Size.width, help=f"a multiple of {Size.head_width}")
    options = parser.parse_args()
    if options.steps < 1 or options.width < 1 or options.width % Size.head_width:
        parser.error(f"--steps must be positive, and --width a positive multiple of {Size.head_width}")
    size, results = Size(width=options.width), []
    for run in RUNS.values():
        train(size, *run, steps=1)  # Kernels compile on first use.
        results.append(train(size, *run, options.steps))

    print(f"{'step':>7}", *(f"{name:>14}" for name in RUNS))
    for step in sorted({*range(0, options.steps, max(options.steps // 10, 1)), options.steps - 1}):
        print(f"{step + 1:7}", *(f"{losses[step]:14.4f}" for losses, _ in results))
    print("seconds", *(f"{seconds:14.2f}" for _, seconds in results))


if __name__ == "__main__":
    main()
