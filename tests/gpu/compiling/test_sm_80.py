from support.gpu_compiling import Compiles

from matloom.gpu.architectures import SM_80


class TestSm80(Compiles):
    architecture = SM_80
