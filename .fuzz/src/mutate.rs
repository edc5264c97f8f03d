//! Mutations that move no byte, since a flatbuffer's offsets survive no insertion.

use std::ops::Range;

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;

/// Changes a few numbers within one of `regions`, and gives the input's new length.
///
/// One time in sixteen it leaves the whole input to libFuzzer, which also cuts and grows it.
pub fn within(
    regions: impl FnOnce(&[u8]) -> Vec<Range<usize>>,
    (data, size, max_size, seed): (&mut [u8], usize, usize, u32),
) -> usize {
    let mut random = Rng::with_seed(seed.into());
    let region = random.choice(regions(&data[..size]));
    let Some(region) = region.filter(|region| region.len() >= 8 && random.u8(..16) > 0) else {
        return fuzzer_mutate(data, size, max_size);
    };
    for _ in 0..random.usize(1..=2) {
        change(&mut data[region.clone()], &mut random);
    }
    size.min(max_size)
}

fn change(bytes: &mut [u8], random: &mut Rng) {
    let word = |bytes: &[u8], at: usize| i32::from_le_bytes([0, 1, 2, 3].map(|i| bytes[at + i]));
    let pick = |random: &mut Rng| 4 * random.usize(..bytes.len() / 4 - 1);

    // Sizes, indices and arguments are small, and most of the other words are offsets.
    let mut at = pick(random);
    for _ in 0..random.u8(..4) {
        if !(-4..=64).contains(&word(bytes, at)) {
            at = pick(random);
        }
    }

    let new = match random.u8(..8) {
        0 => {
            let end = bytes.len().min(at + 16);
            fuzzer_mutate(&mut bytes[at..end], end - at, end - at);
            return;
        }
        1 => {
            let extremes = [-1, -2, i64::MIN, i64::MAX, 1 << 32, 1 << 47, -1 << 47];
            let wide = random.choice(extremes).unwrap_or_default();
            return bytes[at..at + 8].copy_from_slice(&wide.to_le_bytes());
        }
        2 => return bytes[at + 3] = random.u8(..32),
        3 => (1i32 << random.u32(..32)).wrapping_sub(random.i32(0..=1)),
        4 => word(bytes, pick(random)),
        5 => random.i32(0..=8),
        _ => word(bytes, at).wrapping_add(random.i32(-4..=4)),
    };
    bytes[at..at + 4].copy_from_slice(&new.to_le_bytes());
}
