//! What is kept of each gang.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::gang::{GroupKind, Size};
use aliquot_model::Uid;

/// Its namespace and its name.
pub type GangKey = Arc<(String, String)>;

#[derive(Debug, Default)]
pub struct Gangs {
    pub all: BTreeMap<GangKey, Gang>,
    pub of: HashMap<Uid, GangKey>,
    /// Those that may be partly bound, or have had room made. They come before any other pod.
    pub urgent: BTreeSet<GangKey>,
}

#[derive(Debug, Default)]
pub struct Gang {
    /// Each with what it says of the gang's size.
    pub bound: BTreeMap<Uid, Size>,
    pub unbound: BTreeMap<Uid, Size>,
    /// What the last read found in the group that holds its size.
    pub group: Option<Lookup>,
    /// Whether a member has run to its end. It is read only for a gang that is stuck.
    pub has_finished_member: Option<bool>,
    pub reads_again: Option<Instant>,
    pub round: Option<Round>,
    /// Why it does not fit, and since when it has been told so.
    pub reason: Option<(String, Instant)>,
    /// The members that the last search found no room for.
    pub unplaced: Vec<Uid>,
    pub searched_at: Option<Instant>,
    /// Whether a search was put off.
    pub is_due: bool,
    /// How many rounds in a row have failed, and until when it may therefore hold nothing.
    pub failures: u32,
    pub rests_until: Option<Instant>,
    /// Since when it has lacked members, or has been partly bound.
    pub stuck_since: Option<Instant>,
    /// Since when it has been partly bound, with all the other members waiting.
    pub half_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    Missing,
    Size(usize),
}

/// One attempt to start a gang. Each member has a reservation, and none is bound until all can be.
#[derive(Debug)]
pub struct Round {
    pub members: BTreeSet<Uid>,
    /// Those that kube-scheduler has asked to bind.
    pub arrived: BTreeSet<Uid>,
    pub phase: Phase,
    /// Whether pods have left for it.
    pub has_made_room: bool,
    pub due: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    MakingRoom,
    Gathering,
    Binding,
}

impl Gangs {
    pub fn of(&self, member: &Uid) -> Option<&Gang> {
        self.all.get(self.of.get(member)?)
    }

    pub fn round_of(&self, member: &Uid) -> Option<&Round> {
        self.of(member)?.round.as_ref().filter(|round| round.members.contains(member))
    }
}

impl Gang {
    fn sizes(&self) -> impl Iterator<Item = &Size> {
        self.bound.values().chain(self.unbound.values())
    }

    pub fn source(&self) -> Option<(GroupKind, &str)> {
        match self.sizes().next()? {
            Size::Of(kind, name) => Some((*kind, name)),
            Size::Given(_) => None,
        }
    }

    /// Whether any one member is enough, as in the group that Volcano makes for a Deployment.
    pub fn is_trivial(&self) -> bool {
        !matches!(self.sizes().next(), Some(Size::Given(2..)))
            && self.size().is_ok_and(|it| it <= 1)
    }

    /// How many members must run together, or why that is not known. Members that disagree get the most.
    pub fn size(&self) -> Result<usize, String> {
        let given = |size: &Size| if let Size::Given(size) = size { *size } else { 0 };
        match (self.source(), self.group) {
            (None, _) => Ok(self.sizes().map(given).max().unwrap_or(0)),
            (_, Some(Lookup::Size(size))) => Ok(size),
            (Some((kind, name)), Some(Lookup::Missing)) => {
                Err(format!("{} does not exist; create it", kind.spell(name)))
            }
            (Some((kind, name)), None) => Err(format!("{} is yet to be read", kind.spell(name))),
        }
    }
}
