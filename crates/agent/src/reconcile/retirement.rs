//! The amount resources that a predecessor served as devices, such as `volcano.sh/vgpu-memory`.
//!
//! While a pod holds one, it needs a plugin, or no other pod that asks for it can start. Once that
//! plugin hangs up, the kubelet fails such pods for five minutes more. So the agent serves it until
//! it has been out of use for a while, and has the scheduler keep those pods away from then on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// A rollout's next pod should not find the node closed.
const IDLE: Duration = Duration::from_secs(30);

/// Time for the scheduler, and for the kubelet, to hear of a change to the Node.
const NOTICE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum State {
    Wanted,
    Idle { since: Instant },
    Forgotten { since: Instant },
}

#[derive(Default)]
pub struct Retirement(BTreeMap<String, State>);

impl Retirement {
    /// `known` has those that the kubelet takes for a plugin's, and whether each is wanted.
    pub fn advance(&mut self, known: BTreeMap<String, bool>, now: Instant) {
        self.0.retain(|resource, state| match *state {
            _ if known.contains_key(resource) => true,
            State::Forgotten { since } => now < since + NOTICE,
            _ => {
                *state = State::Forgotten { since: now };
                true
            }
        });
        for (resource, is_wanted) in known {
            let state = self.0.entry(resource).or_insert(State::Wanted);
            *state = match *state {
                _ if is_wanted => State::Wanted,
                State::Idle { .. } => *state,
                _ => State::Idle { since: now },
            };
        }
    }

    pub fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    pub fn served(&self, now: Instant) -> BTreeSet<String> {
        self.those(|state| match state {
            State::Wanted => true,
            State::Idle { since } => now < since + IDLE + NOTICE,
            State::Forgotten { .. } => false,
        })
    }

    /// Those for which the node must get no new pods.
    pub fn retiring(&self, now: Instant) -> BTreeSet<String> {
        self.those(|state| match state {
            State::Wanted => false,
            State::Idle { since } => now >= since + IDLE,
            State::Forgotten { .. } => true,
        })
    }

    fn those(&self, is_meant: impl Fn(State) -> bool) -> BTreeSet<String> {
        self.0.iter().filter(|(_, state)| is_meant(**state)).map(|(it, _)| it.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_finds_the_resource_served_or_is_kept_away_until_the_kubelet_has_forgotten_it() {
        let (start, mut retirement) = (Instant::now(), Retirement::default());
        let steps = [
            (0, Some(true), (true, false)),
            (100, Some(false), (true, false)),
            (129, Some(false), (true, false)),
            (130, Some(false), (true, true)),
            // One slipped in before the scheduler had heard.
            (131, Some(true), (true, false)),
            (200, Some(false), (true, false)),
            (235, Some(false), (false, true)),
            (535, None, (false, true)),
            (540, None, (false, false)),
        ];
        for (seconds, is_wanted, expected) in steps {
            let now = start + Duration::from_secs(seconds);
            retirement
                .advance(is_wanted.map(|it| ("memory".into(), it)).into_iter().collect(), now);
            let state = (!retirement.served(now).is_empty(), !retirement.retiring(now).is_empty());
            assert_eq!(state, expected, "at {seconds} s");
        }
        assert!(retirement.is_over());
    }
}
