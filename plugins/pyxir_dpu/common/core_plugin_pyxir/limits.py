"""What a generation of the DPU can run."""

from collections.abc import Collection, Sequence

import attrs

BITS = 8
MAX_SHIFT = 16  # of the bias into the accumulator, and of the accumulator into the result
MAX_ADD_SHIFT = 15
# Beyond this difference between a sum's input positions, Xilinx's two reference runners align them differently.
AGREED_ADD_SPREAD = 2
ACCUMULATOR_BITS = 24
MAX_CHANNELS = 4096
# The DPU's ReLU6 caps the code at 96, which stands for more than 6 below this position.
RELU6_POSITION = 4


@attrs.frozen(kw_only=True)
class Limits:
    """The sizes that one build of the DPU takes.

    Attributes:
        kernels: A convolution's, on each side.
        strides: A convolution's or a pool's.
        dilations: None leaves only the limit on dilation x input channels, and wants a stride of 1.
        bank_depth: The most that kernel height x width x ceil(input channels / 16) may be, or None.
        same_or_valid: Whether a convolution has only these two paddings. If not, a side has up to the kernel's reach.
        depthwise: Whether depthwise convolutions run. No other grouped one does.
        leaky: Whether the hardware is known to have the leaky ReLU. PyXIR admits it either way.
        lone_relu: Whether a ReLU runs that is not part of a convolution or a sum.
        max_pool_kernels: On each side.
        avg_pool_kernels: On each side.
        square_avg_pool: Whether the two sides must be equal.
    """

    kernels: Collection[int]
    strides: Collection[int]
    dilations: Collection[int] | None
    bank_depth: int | None
    same_or_valid: bool
    depthwise: bool
    leaky: bool
    lone_relu: bool
    max_pool_kernels: Collection[int]
    avg_pool_kernels: Collection[int]
    square_avg_pool: bool

    def pool_obstacle(self, averages: bool, kernel: Sequence[int], strides: Sequence[int], channels: int) -> str | None:
        """Why PyXIR leaves this pool on the CPU, if it does."""
        kernels = self.avg_pool_kernels if averages else self.max_pool_kernels
        if found := outside("kernel", kernel, kernels) or outside("stride", strides, self.strides):
            return found
        if averages and self.square_avg_pool and kernel[0] != kernel[1]:
            return f"its kernel, {kernel[0]}x{kernel[1]}, is not square"
        too_many = f"it has {channels} channels, and the DPU takes up to {MAX_CHANNELS}"
        return too_many if channels > MAX_CHANNELS else None


def outside(what: str, sizes: Sequence[int], allowed: Collection[int]) -> str | None:
    """Says so, if a size is not allowed."""
    if all(size in allowed for size in sizes):
        return None
    choices = f"{min(allowed)} to {max(allowed)}" if isinstance(allowed, range) else ", ".join(map(str, allowed))
    return f"its {what} is {'x'.join(map(str, sizes))}, and the DPU takes {choices}"
