//! Memory of a card that is used by processes that Aliquot did not place.

use crate::Mib;

/// What a desktop session takes.
pub const DEFAULT_RESERVE: Mib = Mib(1024);

/// A smaller change is not worth a write to the API server.
const NOTICEABLE: u64 = 128;

/// `used` is all that the driver has given out, `strangers` what it lists for processes outside
/// our pods, and `booked` what our pods were reserved.
///
/// A driver does not list every process, but whatever exceeds our reservations is not ours to give.
pub fn measure(used: Mib, strangers: Mib, booked: Mib) -> Mib {
    strangers.max(used.saturating_sub(booked))
}

/// The figure to publish in place of `published`.
pub fn settle(published: Mib, measured: Mib, reserve: Mib) -> Mib {
    let is_news = published.0.abs_diff(measured.0) >= NOTICEABLE
        || (published > reserve) != (measured > reserve);
    if is_news { measured } else { published }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stranger_is_seen_beside_an_idle_pod_and_when_it_is_not_listed() {
        let cases = [
            ("our pod alone", 7000, 0, 8000, 0),
            ("beside a pod that uses nothing yet", 12000, 12000, 8000, 12000),
            ("not listed", 20000, 0, 8000, 12000),
        ];
        for (case, used, strangers, booked, foreign) in cases {
            assert_eq!(measure(Mib(used), Mib(strangers), Mib(booked)), Mib(foreign), "{case}");
        }
    }

    #[test]
    fn a_small_change_is_published_only_if_it_crosses_the_reserve() {
        let published = |before, now| settle(Mib(before), Mib(now), Mib(1024)).0;
        assert_eq!([published(500, 627), published(500, 628)], [500, 628]);
        assert_eq!([published(1024, 1025), published(1025, 1024)], [1025, 1024]);
    }
}
