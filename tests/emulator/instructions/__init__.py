"""What each instruction does, after NVIDIA's PTX ISA. One that is not here is an error."""

from tests.emulator.instructions import arithmetic, control, copies, loads, mma, wgmma  # noqa: F401
