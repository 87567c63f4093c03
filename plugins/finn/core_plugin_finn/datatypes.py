"""FINN's integer types."""

import attrs

BIPOLAR = "BIPOLAR"


@attrs.frozen
class IntType:
    bits: int
    signed: bool

    @classmethod
    def covering(cls, low: float, high: float) -> "IntType":
        """The narrowest type for these bounds. It has two bits at least: FINN reads one bit as -1 or +1."""
        low, high = int(low), max(int(high), 0)
        bits = max(high, -low - 1).bit_length() + 1 if low < 0 else high.bit_length()
        return cls(max(bits, 2), low < 0)

    @property
    def name(self) -> str:
        return f"{'' if self.signed else 'U'}INT{self.bits}"

    @property
    def low(self) -> int:
        return -(1 << (self.bits - 1)) if self.signed else 0

    @property
    def high(self) -> int:
        return self.low + (1 << self.bits) - 1
