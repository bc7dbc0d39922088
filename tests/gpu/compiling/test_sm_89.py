from support.gpu_compiling import Compiles

from matloom.gpu.architectures import SM_89


class TestSm89(Compiles):
    architecture = SM_89
