"""What one processor of an H100 does in a second: FLOP of long prefill, bytes of narrow jobs, FLOP of wide ones."""

PREFILL_RATE, DECODE_RATE, WIDE_RATE = 4.6e12, 37e9, 2.6e12
