use k8s_openapi::api::resource::v1::ResourceSlice;

use super::*;
use crate::reconcile::node::NodeUpdate;
use crate::reconcile::slices::{DIGEST, digest};

fn jobs(state: &mut State, now: Instant) -> impl Iterator<Item = Job> + use<> {
    reconcile(state, now)
        .0
        .into_iter()
        .filter_map(|it| if let Action::Start(job) = it { Some(job) } else { None })
}

fn update(state: &mut State, now: Instant) -> Option<NodeUpdate> {
    jobs(state, now)
        .find_map(|it| if let Job::PublishNode(update) = it { Some(update) } else { None })
}

fn named(pods: &[Arc<Pod>]) -> State {
    let mut state = node(pods);
    Arc::make_mut(&mut state.observed.node).metadata.name = Some("ash".into());
    state
}

/// As the watch would show it.
fn land(state: &mut State, update: NodeUpdate, now: Instant) {
    let annotations = update.annotations.into_iter().filter_map(|(key, it)| Some((key, it?)));
    let node = &mut Arc::make_mut(&mut state.observed.node).metadata;
    node.annotations.get_or_insert_default().extend(annotations);
    state.publication.end(true, now);
}

#[test]
fn a_node_of_karpenters_is_labelled_with_its_uid() {
    let state = &mut named(&[]);
    let node = &mut Arc::make_mut(&mut state.observed.node).metadata;
    node.uid = Some("7".into());
    node.labels = Some([("karpenter.sh/nodepool".into(), "gpu".into())].into());
    let labels = update(state, Instant::now()).unwrap().labels;
    assert_eq!(labels["aliquot.dev/node"].as_deref(), Some("7"));
}

#[test]
fn a_write_is_not_repeated_before_the_watch_shows_it_and_one_that_failed_is() {
    let (state, now) = (&mut named(&[]), Instant::now());
    let first = update(state, now).unwrap();
    assert_eq!(update(state, now), None, "it is under way");
    state.publication.end(false, now);
    assert_eq!([update(state, now), update(state, now + RETRY)], [None, Some(first)]);
    state.publication.end(true, now + RETRY);
    assert_eq!(update(state, now + PERIOD), None);
}

#[test]
fn a_slice_lists_a_card_only_while_all_its_holders_are_claims() {
    let (state, now) = (&mut named(&[pod("oak", "a", 1, true)]), Instant::now());
    // Whether the slices were given the first card, if they were written.
    let pass = |state: &mut State| {
        (state.slices.no_plugin, state.slices.needs_placeholders) = (None, Some(false));
        state.slices.watched = Some(Vec::new());
        let mut listed = None;
        for job in jobs(state, now) {
            match job {
                Job::PublishNode(update) => land(state, update, now),
                Job::PublishSlices(sent) => {
                    listed = Some(sent.concat().iter().any(|it| it.name == "a"));
                    state.slices.end(sent, Some(Vec::new()), now);
                }
                _ => {}
            }
        }
        listed
    };
    let settle = |state: &mut State| (0..5).filter_map(|_| pass(state)).last();
    assert_eq!(settle(state), Some(false));
    node_pods(state).pods.clear();
    assert_eq!(settle(state), Some(true));
    node_pods(state).claims.push((Token::fresh(), claim("it", &[("", "a", 9, 1)])));
    assert_eq!(settle(state), None);
}

#[test]
fn a_new_agent_rewrites_the_slices_only_if_they_are_out_of_date() {
    // Runs a new agent against an API server, and returns how often it wrote the slices.
    let writes = |pods: &[Arc<Pod>], stored: &mut Vec<ResourceSlice>, has_gate: bool| {
        let (state, now, mut count) = (&mut named(pods), Instant::now(), 0);
        for pass in 0..8 {
            (state.slices.no_plugin, state.slices.needs_placeholders) = (None, Some(true));
            // The Node says all that it said to the last agent before the watch has listed them.
            state.slices.watched =
                (pass > 2).then(|| stored.iter().cloned().map(Arc::new).collect());
            for job in jobs(state, now) {
                match job {
                    Job::PublishNode(update) => land(state, update, now),
                    Job::PublishSlices(sent) => {
                        let mut devices = sent.concat();
                        let dropped = devices.iter_mut().filter(|_| !has_gate);
                        dropped.for_each(|it| it.allow_multiple_allocations = None);
                        let mut slice = ResourceSlice::default();
                        slice.spec.devices = Some(devices);
                        slice.metadata.annotations = Some([(DIGEST.into(), digest(&sent))].into());
                        (*stored, count) = (vec![slice], count + 1);
                        state.slices.end(sent, Some(stored.clone()), now);
                    }
                    _ => {}
                }
            }
        }
        count
    };
    for has_gate in [true, false] {
        let stored = &mut Vec::new();
        assert!(writes(&[], stored, has_gate) > 0);
        assert_eq!(writes(&[], stored, has_gate), 0);
        assert!(writes(&[pod("oak", "a", 1, true)], stored, has_gate) > 0);
    }
}

#[test]
fn the_pod_of_a_claim_that_a_running_pod_keeps_out_is_reported() {
    for (memory, is_reported) in [(4000, false), (4001, true)] {
        let state = &mut named(&[pod("oak", "a", 20000, true)]);
        node_pods(state).pods.insert(Uid("user".into()), user_of("it"));
        state.awaited.insert(Token::fresh(), claim("it", &[("", "a", memory, 1)]));
        let report =
            update(state, Instant::now()).unwrap().annotations["aliquot.dev/agent"].clone();
        assert_eq!(report.unwrap().contains(r#""overbooked":["user"]"#), is_reported);
    }
}
