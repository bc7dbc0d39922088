"""The steps of a launch that only a real device takes, with Triton's compiler and a pretended driver."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

from matloom.gpu import operations  # noqa: E402
from matloom.gpu.architectures import SM_90  # noqa: E402
from matloom.gpu.compiling import meta_weights  # noqa: E402
from matloom.gpu.devices import Device, interpreting  # noqa: E402

pytestmark = pytest.mark.skipif(interpreting(), reason="Triton cannot compile and interpret in one process")


@pytest.fixture
def driver(monkeypatch):
    """Records what Triton would hand to the device."""
    from triton.backends.compiler import GPUTarget

    def launcher(source, metadata):
        return lambda *arguments: pretended.launched.append((metadata, arguments[:5], arguments[9:]))

    pretended = SimpleNamespace(
        launched=[],
        shared_bytes=SM_90.shared_bytes,
        get_current_device=lambda: pretended.index,
        index=object(),  # so that no real device ever finds these kernels among its own
        get_current_stream=lambda device: pretended.stream,
        stream=1,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=lambda *arguments: (None, 2, 0, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": pretended.shared_bytes},
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", pretended)
    return pretended


def layer():
    x = torch.empty(2, 64, dtype=torch.float16, device="meta")
    operation = operations.linear(x, meta_weights("float16", 32, 64))
    plan = operation.plan(Device("meta", "", SM_90, 132))
    return lambda: operation.by_plan(plan, operation.tensors)


def plain(arguments):
    return [(each.shape, each.dtype) if isinstance(each, torch.Tensor) else each for each in arguments]


def test_later_calls_launch_what_triton_did_on_the_current_stream(driver):
    call = layer()
    call()
    driver.stream = 7
    call()
    (_, first_place, first), (_, second_place, second) = driver.launched
    assert (first_place, second_place) == ((1, 1, 1, 1, 2), (1, 1, 1, 7, 2))
    assert plain(first) == plain(second)


def test_a_device_with_less_shared_memory_gets_a_shorter_pipeline(driver):
    driver.shared_bytes = 64 * 1024 - 1
    call = layer()
    call()
    call()
    (metadata, _, first), (_, _, second) = driver.launched
    assert metadata.shared < 64 * 1024 and plain(first) == plain(second)
