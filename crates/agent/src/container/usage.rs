//! What a container's limiter says that it holds of a card. The container can write that file, so
//! nothing that is read here may harm another.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use aliquot_model::Mib;
use aliquot_usage::usage::Reading;
use aliquot_usage::{CardLimit, USAGE_FILE};
use rustix::fs::{major, minor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    /// By its living processes, with what they are just now asking for.
    pub used: Mib,
    /// How much more the card must have free, for an allocation that waits.
    pub need: Mib,
}

/// `directory` is the token's, and `locks` is the text of `/proc/locks`.
pub fn held(directory: &Path, limit: &CardLimit, locks: &str) -> Option<Held> {
    let file = File::open(directory.join(USAGE_FILE)).ok()?;
    let words = |offset: usize, count: usize| {
        let mut bytes = vec![0; count * 8];
        _ = file.read_at(&mut bytes, offset as u64);
        bytes.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it)).collect()
    };
    let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_nanos().try_into().ok()?;
    let (Reading { bytes, need }, own) =
        (Reading::of(limit.key()?, now, words), file.metadata().ok()?);
    let id = format!("{:02x}:{:02x}:{}", major(own.dev()), minor(own.dev()), own.ino());
    let used = living_slots(locks, &id)
        .filter_map(|slot| bytes.get(slot))
        .copied()
        .fold(0, u64::saturating_add);
    Some(Held { used: Mib(used.div_ceil(Mib::BYTES)), need: Mib(need.div_ceil(Mib::BYTES)) })
}

/// A process has the lock on its slot's byte for as long as it lives.
fn living_slots(locks: &str, file: &str) -> impl Iterator<Item = usize> {
    let slot = move |line: &str| line.split(' ').skip_while(|it| *it != file).nth(1)?.parse().ok();
    locks.lines().filter_map(slot)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_slot_lives_while_its_byte_is_locked() {
        let locks = "1: OFDLCK ADVISORY  WRITE -1 00:1a:77 3 3\n2: POSIX  ADVISORY  WRITE 9 00:1a:770 0 EOF\n";
        assert_eq!(Vec::from_iter(super::living_slots(locks, "00:1a:77")), [3]);
    }
}
