"""CRC-32. zlib-ng computes the same sums several times faster, and a checkout that lacks it still works."""

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

__all__ = ["crc32"]
