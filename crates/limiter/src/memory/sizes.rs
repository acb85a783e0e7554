//! What a request is expected to cost. An audit makes up for what these miss.

use crate::ffi::types::Array;

const PAGE: u64 = 2 << 20;
const ALIGNMENT: u64 = 512;

fn rounded(bytes: u64, unit: u64) -> u64 {
    bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
}

/// The driver packs small allocations into pages, and gives large ones pages of their own.
pub fn linear(bytes: u64) -> u64 {
    rounded(bytes, if bytes > PAGE / 2 { PAGE } else { ALIGNMENT })
}

pub fn pitched(width: u64, height: u64) -> u64 {
    linear(rounded(width, ALIGNMENT).saturating_mul(height))
}

pub fn array(
    Array { extent: [width, height, depth], format, channels, flags }: Array,
    levels: u32,
) -> u64 {
    const LAYERED_OR_CUBEMAP: u32 = 0x01 | 0x04;
    const SPARSE_OR_DEFERRED: u32 = 0x40 | 0x80;
    if flags & SPARSE_OR_DEFERRED != 0 {
        return 0;
    }
    let bits = match format {
        0x01 | 0x08 => channels.saturating_mul(8),
        0x02 | 0x09 | 0x10 => channels.saturating_mul(16),
        0x03 | 0x0a | 0x20 => channels.saturating_mul(32),
        // The normalised formats have their own number of channels.
        0xc0 | 0xc6 => 8,
        0xc1 | 0xc3 | 0xc7 | 0xc9 => 16,
        0xc2 | 0xc4 | 0xc8 | 0xca | 0x50 => 32,
        0xc5 | 0xcb => 64,
        // The least of any packed or compressed format.
        _ => 4,
    };
    let texels = |level: u32| {
        let halved = |size: u64| size.wrapping_shr(level).max(1);
        let depth = if flags & LAYERED_OR_CUBEMAP == 0 { halved(depth) } else { depth.max(1) };
        halved(width).saturating_mul(halved(height)).saturating_mul(depth)
    };
    let all = (0..levels.clamp(1, 32)).map(texels).fold(0, u64::saturating_add);
    linear(all.saturating_mul(bits.into()) / 8)
}

/// The bytes that some of these ranges cover, each given by its start and size. A graph uses an
/// address again for an allocation that follows a free.
pub fn covered(ranges: impl IntoIterator<Item = (u64, u64)>) -> u64 {
    let sorted: alloc::collections::BTreeSet<_> = ranges.into_iter().collect();
    let add = |(sum, reached): (u64, u64), (start, size): (u64, u64)| {
        let end = start.saturating_add(size).max(reached);
        (sum.saturating_add(end.saturating_sub(start.max(reached))), end)
    };
    linear(sorted.into_iter().fold((0, 0), add).0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_size_is_rounded_as_the_driver_does_and_never_wraps() {
        assert_eq!(
            [0, 1, MIB, MIB + 1, 2 * MIB + 1, u64::MAX - 1].map(linear),
            [0, 512, MIB, 2 * MIB, 4 * MIB, u64::MAX]
        );
        assert_eq!([pitched(1, 8192), pitched(u64::MAX, 2)], [4 * MIB, u64::MAX]);
    }

    #[test]
    fn an_array_counts_its_levels_and_layers() {
        let floats = |extent, flags| Array { extent, format: 0x20, channels: 4, flags };
        let cases = [
            ("flat", floats([1024, 1024, 0], 0), 1, 16),
            ("mipmapped", floats([1024, 1024, 0], 0), 2, 20),
            ("a volume halves in depth", floats([256, 256, 16], 0), 2, 18),
            ("layers do not", floats([256, 256, 16], 1), 2, 20),
            ("normalised", Array { format: 0xc5, ..floats([1024, 1024, 0], 0) }, 1, 8),
            ("sparse", floats([65536, 65536, 0], 0x40), 1, 0),
        ];
        for (case, shape, levels, mib) in cases {
            assert_eq!(array(shape, levels), mib * MIB, "{case}");
        }
    }

    #[test]
    fn an_address_that_a_graph_reuses_counts_once() {
        assert_eq!(
            covered([
                (0, 8 * MIB),
                (0, 8 * MIB),
                (2 * MIB, MIB),
                (6 * MIB, 4 * MIB),
                (64 * MIB, 2 * MIB)
            ]),
            12 * MIB
        );
    }
}
