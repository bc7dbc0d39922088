from support.gpu_compiling import Compiles

from matloom.gpu.architectures import GFX942


class TestGfx942(Compiles):
    architecture = GFX942
