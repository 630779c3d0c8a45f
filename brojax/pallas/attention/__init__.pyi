from ._backward import backward as backward
from ._decode import decode as decode
from ._forward import forward as forward
from ._limits import decode_obstacle as decode_obstacle
from ._limits import obstacle as obstacle
