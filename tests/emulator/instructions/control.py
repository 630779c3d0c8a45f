"""Branches, barriers and fences. A handler that returns True lets other warpgroups run."""

import numpy as np

from tests.emulator.faults import Hazard, supported
from tests.emulator.memory import SHARED_WINDOW, Barrier
from tests.emulator.ptx import instruction
from tests.emulator.warpgroup import in_every_block


@instruction(
    "prefetch.tensormap",
    "setmaxnreg.(?:inc|dec).sync.aligned.u32",
    "wgmma.fence.sync.aligned",
    "fence.mbarrier_init.release.cluster",
    "bar.warp.sync",
)
def ignore(group, *operands):
    """These concern time, the register file, or orders that the emulator keeps anyway."""


@instruction("bra(?:.uni)?")
def branch(group, target):
    group.jump(target)


@instruction("ret", "exit")
def finish(group):
    supported(group.mask is group.active, "a guarded return")
    if group.parked:
        group.resume_parked()
    else:
        group.counter = None
    return True


@instruction("fence.proxy.async(?:.shared::cta)?")
def fence(group):
    supported(group.mask is None, "a fence by part of a warpgroup")
    group.blocks.shared.fence(group)


@instruction("(?:bar|barrier).sync(?:.aligned)?")
def synchronise(group, number, threads=None):
    supported(group.mask is None, "a barrier for part of a warpgroup")
    blocks = group.blocks
    threads = group.uniform(threads, "u32") if threads else blocks.kernel.launch.threads
    barrier = blocks.barriers.setdefault(("named", group.uniform(number, "u32")), Barrier(threads))
    group.awaited = barrier, barrier.parity
    barrier.arrive(128)
    if threads == blocks.kernel.launch.threads and not barrier.arrivals:
        blocks.shared.synchronise_block()
    blocks.shared.synchronise(group)
    group.interval = next(blocks.intervals)
    return True


def barrier_address(group, operand):
    addresses = in_every_block(group.address(operand)) % SHARED_WINDOW
    supported((addresses == addresses[0]).all(), "a barrier for each thread")
    Hazard.MISALIGNED.check(addresses[0] % 8)
    return addresses[0].item()


@instruction("mbarrier.init.shared(?:::cta)?.b64")
def initialise(group, address, count):
    group.blocks.shared.has_mbarriers = True
    group.blocks.barriers[barrier_address(group, address)] = Barrier(group.uniform(count, "u32"))


@instruction("mbarrier.arrive<expects:.expect_tx|>(?:.release.cta)?.shared(?:::cta)?.b64")
def arrive(group, state, address, amount="1", *, expects):
    barrier, threads = group.blocks.barriers[barrier_address(group, address)], len(group.threads)
    total = threads * group.uniform(amount, "u32")
    barrier.arrive(*((threads, total) if expects else (total,)))
    return True


@instruction("mbarrier.try_wait.parity(?:.acquire.cta)?.shared(?:::cta)?.b64")
def wait(group, done, address, parity, patience=None):
    barrier = group.blocks.barriers[barrier_address(group, address)]
    group.awaited = barrier, group.uniform(parity, "u32")
    group.write(done, np.array([[True]]))
    return True
