"""The `hls4ml` target. It writes every tensor as a fixed-point type: one scale, no zero point, two bits for a sign."""
