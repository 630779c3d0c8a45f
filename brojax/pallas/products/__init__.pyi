from ._grouped import grouped_product as grouped_product
from ._limits import obstacle as obstacle
from ._limits import rows_of_a_tile as rows_of_a_tile
from ._logits import exponentiated_logits as exponentiated_logits
from ._outer import grouped_outer as grouped_outer
