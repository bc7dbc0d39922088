"""`matloom asm`: a kernel's assembly, for any target."""

from typing import Annotated

import typer


def asm(
    kernel: Annotated[
        str, typer.Argument(metavar="KERNEL", help="matmul or linear; on a GPU, also attention.")
    ],
    dtype: Annotated[
        str, typer.Option(metavar="NAME", help="The operands' dtype, or for linear the weights' format.")
    ] = "float32",
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Such as avx2, avx512, neon, sm_90 or gfx942; by default this CPU's."
        ),
    ] = None,
) -> None:
    """Print the code that a large operation runs. The target need not be present.

    Example: matloom asm matmul --dtype bfloat16 --target avx512
    """
    from matloom.bench.operands import full_name
    from matloom.cpu import listing, targets
    from matloom.gpu.architectures import ARCHITECTURES

    name = None if target is None else target.strip().lower()
    if name in ARCHITECTURES:
        from matloom.gpu.devices import require

        require("torch", "PyTorch")
        require("triton", "Triton")
        from matloom.gpu import compiling

        print(compiling.assembly(kernel, full_name(dtype), ARCHITECTURES[name]))
    elif name is None or name in targets.NAMES:
        print(listing.assembly(kernel, full_name(dtype), name))
    else:
        raise ValueError(
            f"unknown target {target!r}; choose from {', '.join([*targets.NAMES, *ARCHITECTURES])}"
        )
