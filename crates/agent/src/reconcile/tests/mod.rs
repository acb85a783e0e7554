mod burst;
mod claims;
mod containers;
mod publishing;

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use tokio::sync::oneshot;

use super::call::{Call, OpenCall};
use super::*;
use crate::container::Token;
use crate::container::spec::ContainerSpec;
use crate::fixtures::{claim, hardware, pod};
use crate::kubelet::checkpoint::Entry;
use crate::node_pods::{NodePods, live};

/// The kubelet has given each pod's container `main` one slot, which has the pod's name.
fn node(pods: &[Arc<Pod>]) -> State {
    let mut node_pods = NodePods { pods: live(pods.to_vec()), ..NodePods::default() };
    let entry = |uid: &Uid| Entry {
        pod: uid.clone(),
        container: "main".into(),
        resource: "nvidia.com/gpu".into(),
        slots: [uid.to_string()].into(),
        token: Token::fresh(),
    };
    (node_pods.checkpoint.own, node_pods.checkpoint.exists) =
        (node_pods.pods.keys().map(entry).collect(), true);
    let mut state = State::new(None);
    (state.observed.node_pods, state.hardware) = (node_pods.into(), hardware());
    state
}

fn user_of(claim: &str) -> Arc<Pod> {
    let spec = serde_json::json!({"resourceClaims": [{"name": "own", "resourceClaimName": claim}],
        "containers": [{"name": "main", "resources": {"claims": [{"name": "own"}]}}]});
    serde_json::from_value(serde_json::json!({"metadata": {"uid": "user"}, "spec": spec})).unwrap()
}

fn node_pods(state: &mut State) -> &mut NodePods {
    Arc::get_mut(&mut state.observed.node_pods).unwrap()
}

/// The answer to a call that has waited for so long. `None` if it waits on.
fn answer(state: &mut State, call: Call, waited: u64) -> Option<Result<ContainerSpec, String>> {
    let ((caller, _open), since) = (oneshot::channel(), Instant::now());
    state.calls = vec![OpenCall { call, since, caller }];
    reconcile(state, since + Duration::from_secs(waited)).0.into_iter().find_map(|action| {
        let Action::Answer { mut first, verdict, .. } = action else { return None };
        Some(match (verdict, first.pop()) {
            (Ok(_), Some(FileAction::WriteSpec(_, spec))) => Ok(spec),
            (verdict, _) => Err(verdict.err().unwrap().to_string()),
        })
    })
}

#[track_caller]
fn assert_refused(answer: Option<Result<ContainerSpec, String>>, cause: &str) {
    let refusal = answer.unwrap().unwrap_err();
    assert!(refusal.contains(cause), "{refusal}");
}
