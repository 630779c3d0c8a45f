"""The short-time Fourier transform and its inverse.

Both are linear, so each backward is its forward's steps transposed, in reverse order. The window
is a constant.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from brojax.ops._checks import Checks
from brojax.ops._vjp import define_op, widen
from brojax.ops._windows import PadMode, pad_axis, unpad_axis


def stft(
    x: Float[Array, "*batch L"],
    window: Float[Array, " window"],
    *,
    n_fft: int,
    hop_length: int,
    center: bool = True,
    normalized: bool = False,
) -> Complex[Array, "*batch frames bins"]:
    """The real FFT of windowed frames of `n_fft` samples, one every `hop_length`, in complex64.

    Args:
        window: centred in the frame, if it is shorter.
        center: reflect-pad x, so that frame i is centred on sample `i·hop_length`.
        normalized: divide by `√n_fft`.
    """
    check = Checks("stft")
    check.floats("x", x, "... L")
    framing = _Framing(x.shape[-1], n_fft, hop_length, center, normalized)
    _check_framing(check, "x", window, framing)
    return _stft(x, window, framing=framing)


def istft(
    spec: Complex[Array, "*batch frames bins"],
    window: Float[Array, " window"],
    *,
    n_fft: int,
    hop_length: int,
    length: int,
    center: bool = True,
    normalized: bool = False,
) -> Float[Array, "*batch L"]:
    """The `length` samples whose `stft` is `spec`, in float32. Those that no window meets are 0."""
    check = Checks("istft")
    framing = _Framing(length, n_fft, hop_length, center, normalized)
    _check_framing(check, "length", window, framing)
    check.complexes("spec", spec, f"... {framing.frames} {n_fft // 2 + 1}")
    return _istft(spec, window, framing=framing)


class _Framing(NamedTuple):
    length: int
    n_fft: int
    hop: int
    center: bool
    normalized: bool

    @property
    def sides(self) -> tuple[int, int]:
        return (self.n_fft // 2, self.n_fft - self.n_fft // 2) if self.center else (0, 0)

    @property
    def frames(self) -> int:
        return (self.length + sum(self.sides) - self.n_fft) // self.hop + 1

    @property
    def gain(self) -> float:
        return 1 / math.sqrt(self.n_fft) if self.normalized else 1

    @property
    def copies(self) -> np.ndarray:
        """How often each bin is in the full spectrum: once at 0 and at Nyquist, else twice."""
        return np.where(2 * np.arange(self.n_fft // 2 + 1) % self.n_fft, 2, 1).astype(np.float32)

    @property
    def mirrors(self) -> list[tuple[tuple[int, int], PadMode]]:
        """The left side goes first: with an odd `n_fft`, the right may reach back into it."""
        low, high = self.sides
        return [((low, 0), "reflect"), ((0, high), "reflect" if self.length > 1 else "edge")]

    def centred(self, window: Array) -> Array:
        spare = self.n_fft - len(window)
        return jnp.pad(widen(window), (spare // 2, spare - spare // 2))

    def analyse(self, padded: Array, window: Array) -> Array:
        starts = self.hop * jnp.arange(self.frames)
        frames = jnp.take(padded, starts[:, None] + jnp.arange(self.n_fft), -1, mode="clip")
        return jnp.fft.rfft(frames * self.centred(window))

    def synthesise(self, spec: Array, window: Array) -> Array:
        # A real signal has no imaginary part at 0 or Nyquist, and FFT libraries may rely on that.
        spec = jnp.where(self.copies == 1, spec.real, spec)
        return self.overlap_add(jnp.fft.irfft(spec, self.n_fft) * self.centred(window))

    def overlap_add(self, frames: Array) -> Array:
        """`[..., frames, n_fft]` to the padded signal, with no scatter."""
        batch, pieces = frames.shape[:-2], -(-self.n_fft // self.hop)
        frames = pad_axis(frames, -1, (0, pieces * self.hop - self.n_fft), "zeros")
        # Row j holds piece j of every frame. Read one hop narrower, it starts j hops later.
        rows = frames.reshape(*batch, self.frames, pieces, self.hop).swapaxes(-2, -3)
        rows = pad_axis(rows, -2, (0, pieces + 1), "zeros")
        width = (self.frames + pieces) * self.hop
        flat = rows.reshape(*batch, pieces * (width + self.hop))[..., : pieces * width]
        return flat.reshape(*batch, pieces, width).sum(-2)[..., : self.length + sum(self.sides)]

    def divide_by_envelope(self, padded: Array, window: Array) -> Array:
        squares = jnp.broadcast_to(self.centred(window) ** 2, (self.frames, self.n_fft))
        envelope = self.overlap_add(squares)
        return padded * jnp.where(envelope > 1e-10, 1 / envelope, 0)


def _check_framing(check: Checks, name: str, window: Array, framing: _Framing) -> None:
    check.per_axis("n_fft", framing.n_fft, 1, lowest=1)
    check.per_axis("hop_length", framing.hop, 1, lowest=1)
    check.floats("window", window, "samples")
    fits = 1 <= len(window) <= framing.n_fft
    check.require(fits, "window", f"has {len(window)} samples", f"from 1 to {framing.n_fft}")
    shortest = framing.n_fft // 2 + 1 if framing.center else framing.n_fft
    got = f"gives {framing.length} samples"
    check.require(framing.length >= shortest, name, got, f"at least {shortest}")


def _stft_forward(x: Array, window: Array, *, framing: _Framing) -> tuple[Array, Array]:
    padded = widen(x)
    for sides, mode in framing.mirrors:
        padded = pad_axis(padded, -1, sides, mode)
    return framing.analyse(padded, framing.gain * widen(window)), window


def _stft_backward(window: Array, g: Array, *, framing: _Framing) -> tuple[Array, None]:
    spec = g.conj() * (framing.gain * framing.n_fft / framing.copies)
    dx = framing.synthesise(spec, window)
    for sides, mode in reversed(framing.mirrors):
        dx = unpad_axis(dx, -1, sides, mode)
    return dx, None


def _istft_forward(spec: Array, window: Array, *, framing: _Framing) -> tuple[Array, Array]:
    padded = framing.divide_by_envelope(framing.synthesise(spec / framing.gain, window), window)
    return unpad_axis(padded, -1, framing.sides, "zeros"), window


def _istft_backward(window: Array, g: Array, *, framing: _Framing) -> tuple[Array, None]:
    padded = framing.divide_by_envelope(pad_axis(g, -1, framing.sides, "zeros"), window)
    weights = framing.copies / (framing.gain * framing.n_fft)
    return framing.analyse(padded, window).conj() * weights, None


_stft = define_op(_stft_forward, _stft_backward, constants=[1])
_istft = define_op(_istft_forward, _istft_backward, constants=[1])
