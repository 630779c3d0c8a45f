"""Runs Mosaic's own host code, straight-line LLVM IR, to learn how it launches a kernel."""

import dataclasses
import re

from brojax._target import absent_card
from tests import cards
from tests.emulator.faults import Hazard, supported

# By the number that Mosaic gives each element type.
_ELEMENT_BYTES = {2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2}
# A struct counts as an array of pointers: only the last field of the one in use is larger.
_SIZES = {"i8": 1, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8, "ptr": 8, "struct": 8}


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """What TMA knows of an array. The last axis changes fastest, and strides count elements."""

    address: int
    element_bytes: int
    shape: list[int]
    strides: list[int]
    box: list[int]
    swizzle: int  # In bytes, or 0.

    def __post_init__(self):
        """The demands of cuTensorMapEncodeTiled."""
        *outer, inner = (stride * self.element_bytes for stride in self.strides)
        row = self.box[-1] * self.element_bytes
        demands = [
            len(self.shape) <= 5,
            all(0 < size <= 2**32 for size in self.shape),
            all(0 < size <= 256 for size in self.box),
            all(n % 16 == 0 for n in (self.address, row, *outer)),
            all(stride < 2**40 for stride in outer) and inner == self.element_bytes,
            row <= (self.swizzle or row),
        ]
        Hazard.BAD_LAUNCH.check(not all(demands))


@dataclasses.dataclass(frozen=True)
class Launch:
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    parameters: list[int]
    tensor_maps: dict[int, TensorMap]  # By their addresses.

    def __post_init__(self):
        Hazard.BAD_LAUNCH.check(max(self.grid[1:]) > 65535 or self.threads > 1024)
        Hazard.BAD_LAUNCH.check(
            self.shared_bytes > absent_card(cards.under_test().name).shared_memory
        )
        supported(self.threads % 128 == 0, "blocks that are not whole warpgroups")


def read_launch(listing, buffers):
    """`buffers` are the addresses of the kernel's inputs and outputs."""
    body = re.search(r"define \w+ @\w+\(ptr %0, ptr %1[^)]*\) \{\n(.*?)\n\}", listing, re.DOTALL)
    host = _Host(buffers, parameters=len(re.findall(r"^\s+\.param ", listing, re.MULTILINE)))
    for line in body[1].splitlines():
        if launch := host.execute(line.strip()):
            return launch
    raise AssertionError("the host code launches nothing")


class _Host:
    def __init__(self, buffers, parameters):
        self.parameters, self.tensor_maps = parameters, {}
        # The list of buffers is the second argument, or in JAX 0.11 the third.
        self.values = {"%0": 0, "%1": 8, "%2": 8}
        self.memory = {8 + 8 * i: address for i, address in enumerate(buffers)}
        self.stack = 1 << 20

    def value(self, word):
        if word in ("undef", "poison"):
            return {}
        return self.values[word] if word[0] == "%" else 0 if word == "null" else int(word)

    def array(self, address, length, size=8):
        return [self.memory[address + size * i] for i in range(length)]

    def execute(self, line):
        name, _, text = line.rpartition(" = ")
        text = re.sub(r", align \d+| inbounds| nuw| nsw", "", re.sub(r"\{[^}]*\}", "struct", text))
        words = [part.split()[-1] for part in text.rstrip(")").split(",")]
        if called := re.match(r"call \w+ @mosaic_gpu_(\w+)", text):
            supported(hasattr(self, called[1]), line)
            return getattr(self, called[1])(*map(self.value, words))
        self.values[name] = self.evaluate(text, words)
        return None

    def evaluate(self, text, words):
        value = self.value
        match text.split()[0], words:
            case "alloca", _:
                self.stack += 1 << 16
                return self.stack
            case "load", ["i8]", address]:  # The tensor maps, which stay where they are.
                return value(address)
            case "load", [_, address]:
                return self.memory.get(value(address))
            case "store", [stored, address]:
                self.memory[value(address)] = value(stored)
            case "getelementptr", [element, base, *_, index]:
                return value(base) + value(index) * _SIZES[element]
            case "insertvalue", [struct, field, *path]:
                return value(struct) | {tuple(path): value(field)}
            case "extractvalue", [struct, *path]:
                return value(struct)[tuple(path)]
            case "ptrtoint" | "inttoptr" | "sext" | "zext" | "trunc", _:
                return value(text.split()[2])
            case "add", [a, b]:
                return value(a) + value(b)
            case "mul", [a, b]:
                return value(a) * value(b)
            case _:
                supported(False, text)
        return None

    # The functions of Mosaic's runtime that the host code calls.

    def init_tma_desc(self, at, address, element, rank, shape, strides, swizzle, box):
        supported(element in _ELEMENT_BYTES, f"tensor maps of element type {element}")
        axes = (self.array(pointer, rank) for pointer in (shape, strides, box))
        swizzle = swizzle if swizzle >= 32 else 0
        self.tensor_maps[at] = TensorMap(address, _ELEMENT_BYTES[element], *axes, swizzle)

    def build_kernel_spec(self, *arguments):
        """A parameter with a size is passed by value, which the kernel reads at its address."""
        pointers, sizes = (
            self.array(arguments[13], self.parameters),
            self.array(arguments[14], self.parameters, size=4),
        )
        pairs = zip(pointers, sizes, strict=True)
        return self._launch(arguments, [at if size else self.memory[at] for at, size in pairs])

    def launch_kernel(self, *arguments):  # JAX 0.11.
        pointers = self.array(arguments[13], self.parameters)
        return self._launch(arguments, [self.memory[at] for at in pointers])

    def _launch(self, arguments, parameters):
        grid, cluster, block = arguments[1:4], arguments[4:7], arguments[7:10]
        supported(max(cluster) <= 1 and block[1:] == (1, 1), "clusters, or blocks of several axes")
        return Launch(grid, block[0], arguments[10], parameters, self.tensor_maps)
