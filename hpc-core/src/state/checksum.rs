//! FNV-1a. Stored files depend on it, and the standard library's hash may change between releases.

pub(crate) const OF_NOTHING: u64 = 0xcbf2_9ce4_8422_2325;

/// The checksum of what `sum` covers, followed by these bytes.
pub(crate) fn extend(sum: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(sum, |sum, byte| (sum ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}

/// A checksum whose bits all depend on the last byte too.
pub(crate) fn of(bytes: &[u8]) -> u64 {
    let sum = extend(OF_NOTHING, bytes);
    (sum ^ (sum >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23)
}
