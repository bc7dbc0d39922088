from support.gpu_compiling import Compiles

from matloom.gpu.architectures import SM_100


class TestSm100(Compiles):
    architecture = SM_100
