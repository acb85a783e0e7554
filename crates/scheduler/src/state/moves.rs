//! What is kept of the pods that can be moved, and of the moves under way.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Instant;

use aliquot_cluster::defrag::{self, Move};
use aliquot_cluster::mobility::Mobility;
use aliquot_model::{Request, Uid};

#[derive(Debug, PartialEq)]
pub struct Movable {
    pub request: Request,
    pub mobility: Mobility,
}

#[derive(Debug)]
pub struct UnderWay {
    pub entry: Move,
    /// Whether its eviction has been asked for.
    pub is_begun: bool,
    /// When its place is given up.
    pub due: Instant,
}

#[derive(Debug, Default)]
pub struct Moves {
    pub movable: HashMap<Uid, Arc<Movable>>,
    /// The pods of one controller are alike, and share an entry.
    by_controller: HashMap<Uid, Weak<Movable>>,
    /// By the pod that is moved.
    pub under_way: BTreeMap<Uid, UnderWay>,
    /// As the watch last showed it.
    pub on_record: Option<defrag::Moves>,
    pub rests_until: Option<Instant>,
    /// The unasked moves so far have used up what the rate allows until then.
    pub spent_until: Option<Instant>,
    pub searches_again: Option<Instant>,
}

impl Moves {
    pub fn note(&mut self, pod: &Uid, controller: Option<&Uid>, movable: Option<Movable>) {
        let Some((controller, movable)) = controller.zip(movable) else {
            self.movable.remove(pod);
            return;
        };
        let known =
            self.by_controller.get(controller).and_then(Weak::upgrade).filter(|it| **it == movable);
        let movable = known.unwrap_or_else(|| movable.into());
        self.by_controller.insert(controller.clone(), Arc::downgrade(&movable));
        self.movable.insert(pod.clone(), movable);
        if self.by_controller.len() > 2 * self.movable.len() {
            self.by_controller.retain(|_, it| it.strong_count() > 0);
        }
    }

    pub fn record(&self) -> defrag::Moves {
        defrag::Moves { moves: self.under_way.values().map(|it| it.entry.clone()).collect() }
    }
}
