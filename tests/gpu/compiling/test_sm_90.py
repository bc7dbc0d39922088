from support.gpu_compiling import Compiles

from matloom.gpu.architectures import SM_90


class TestSm90(Compiles):
    architecture = SM_90
