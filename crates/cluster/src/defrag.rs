//! The records of moves, in the chart's ConfigMap.

use aliquot_model::{Assignment, DeviceId, Mib, Record, Uid};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};

use crate::pod_state::PodRef;

pub fn config_map(release: &str) -> String {
    format!("{release}-defrag")
}

/// `None` if it has none, or none that this release can read.
pub fn record<R: Record>(config_map: &ConfigMap) -> Option<R> {
    R::decode(config_map.data.as_ref()?.get(R::NAME)?).ok()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "goal")]
pub enum Goal {
    StartWaitingPods,
    /// With no cards named, all of them.
    Empty {
        node: String,
        cards: Vec<DeviceId>,
    },
}

/// What `aliquot defrag --apply` asks of the leader.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub id: String,
    /// In seconds since the epoch. After that nobody waits for it.
    pub expires: i64,
    #[serde(flatten)]
    pub goal: Goal,
}

impl Record for Order {
    const NAME: &'static str = "order";
    const VERSION: u32 = 1;
}

/// Its JSON is a contract with users' programs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub moves: Vec<Move>,
    /// The waiting pods that the moves make room for.
    pub starts: Vec<Start>,
    /// Why the goal is out of reach, wholly or for some of the waiting pods.
    pub obstacles: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    #[serde(flatten)]
    pub pod: PodRef,
    pub node: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// That of the order.
    pub id: String,
    #[serde(flatten)]
    pub outcome: Outcome,
}

impl Record for Answer {
    const NAME: &'static str = "answer";
    const VERSION: u32 = 1;
}

/// A pod that is evicted, and the place that is kept for its replacement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    #[serde(flatten)]
    pub pod: PodRef,
    pub controller: Uid,
    pub from: String,
    pub to: String,
    pub assignment: Assignment,
    pub millicores: u64,
    #[serde(rename = "hostMemoryMiB")]
    pub host_memory: Mib,
    /// The waiting pod that it makes room for.
    #[serde(rename = "for", default, skip_serializing_if = "Option::is_none")]
    pub beneficiary: Option<Uid>,
}

/// Those under way. It is written before any is begun, so that the next leader keeps their places.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moves {
    pub moves: Vec<Move>,
}

impl Record for Moves {
    const NAME: &'static str = "moves";
    const VERSION: u32 = 1;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_of_each_record_is_read() {
        let entry = r#"{"uid":"u","namespace":"n","name":"p","controller":"c","from":"a","to":"b",
            "assignment":{"containers":{"main":[{"id":"GPU-1","memoryMiB":5,"computeThousandths":0}]}},
            "millicores":100,"hostMemoryMiB":64,"for":"w"}"#;
        let Moves { moves } =
            Moves::decode(&format!(r#"{{"version":1,"moves":[{entry}]}}"#)).unwrap();
        assert_eq!((&*moves[0].to, &moves[0].beneficiary), ("b", &Some(Uid("w".into()))));
        let answer =
            format!(r#"{{"version":1,"id":"1","moves":[{entry}],"starts":[],"obstacles":[]}}"#);
        assert_eq!(Answer::decode(&answer).unwrap().outcome.moves, moves);
        let order = Order::decode(
            r#"{"version":1,"id":"1","expires":9,"goal":"empty","node":"a","cards":[]}"#,
        );
        assert_eq!(order.unwrap().goal, Goal::Empty { node: "a".into(), cards: Vec::new() });
    }
}
