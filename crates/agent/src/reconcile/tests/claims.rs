use aliquot_model::{Claim, ClaimDevice, Grant, Mib};
use aliquot_usage::Limits;
use serde_json::{Value, json};

use super::*;

/// `before` are prepared, each with the limits that it has. One that is `new` too has its token.
fn prepare(
    new: &Claim,
    before: &[(Claim, Option<Limits>)],
    pods: &[Arc<Pod>],
    waited: u64,
) -> Option<Result<ContainerSpec, String>> {
    let (token, state) = (Token::fresh(), &mut node(pods));
    node_pods(state).checkpoint.own.clear();
    node_pods(state).pods.insert(Uid("user".into()), Arc::default());
    for (claim, limits) in before {
        let own = if claim == new { token.clone() } else { Token::fresh() };
        state.observed.limits.extend(limits.clone().map(|it| (own.clone(), it)));
        node_pods(state).claims.push((own, claim.clone()));
    }
    let result = |ClaimDevice { request, grant: Grant { id, share }, .. }: &ClaimDevice| {
        let compute = if share.memory == Mib(24000) { 0 } else { share.compute.0 / 10 };
        json!({"request": request, "driver": "gpu.aliquot.dev", "pool": "ash", "device": id,
            "consumedCapacity": {"memory": format!("{}Mi", share.memory.0), "compute": compute}})
    };
    let object = json!({"metadata": {"name": new.name}, "status": {"reservedFor": [{"uid": "user"}],
        "allocation": {"devices": {"results": new.parts.iter().map(result).collect::<Value>()}}}});
    answer(state, Call::PrepareClaim(token, serde_json::from_value(object).unwrap()), waited)
}

fn beside(
    new: &Claim,
    before: &[&Claim],
    pods: &[Arc<Pod>],
) -> Option<Result<ContainerSpec, String>> {
    prepare(new, &Vec::from_iter(before.iter().map(|it| (Claim::clone(it), None))), pods, 25)
}

#[test]
fn a_claim_waits_for_whoever_still_has_its_room_and_is_prepared_again_at_once() {
    let (old, new) =
        (claim("old", &[("gpu", "a", 20000, 100)]), claim("new", &[("gpu", "a", 4001, 0)]));
    assert!(prepare(&new, &[(old.clone(), None)], &[], 24).is_none());
    assert_refused(beside(&new, &[&old], &[]), "beside those that came before it");
    assert!(beside(&new, &[&old, &new], &[]).unwrap().is_ok());
    let small = claim("small", &[("gpu", "a", 4000, 1)]);
    assert_refused(beside(&small, &[&old], &[]), "no room");
    assert!(beside(&small, &[&claim("most", &[("gpu", "a", 20000, 99)])], &[]).unwrap().is_ok());

    assert!(beside(&new, &[], &[pod("runs", "a", 19999, true)]).unwrap().is_ok());
    assert_refused(beside(&new, &[], &[pod("runs", "a", 20000, true)]), "no room");
    assert!(
        beside(&new, &[], &[pod("waits", "a", 20000, false), pod("apart", "b", 1, true)])
            .unwrap()
            .is_ok()
    );
    assert_refused(beside(&claim("bytes", &[("gpu", "a", 1, 0)]), &[], &[]), "is in bytes");
}

#[test]
fn a_container_that_would_lose_a_cap_does_not_start() {
    let user = |resources: Value| {
        let named = ["one", "two"].map(|name| json!({"name": name, "resourceClaimName": name}));
        let spec = json!({"resourceClaims": named, "containers": [{"name": "main", "resources": resources}]});
        [Arc::new(serde_json::from_value(json!({"spec": spec})).unwrap())]
    };
    let both = user(json!({"claims": [{"name": "one"}, {"name": "two"}]}));
    let [share, whole] = [1000, 24000].map(|memory| claim("one", &[("gpu", "a", memory, 0)]));
    let second = claim("two", &[("gpu", "b", 24000, 0)]);
    assert_refused(beside(&second, &[&share], &both), "put all its requests in one claim");
    assert!(beside(&second, &[&whole], &both).unwrap().is_ok());

    let mixed = user(json!({"claims": [{"name": "two"}], "limits": {"nvidia.com/gpu": 1}}));
    assert_refused(beside(&second, &[], &mixed), "both by a claim and by its limits");
}

#[test]
fn a_container_with_part_of_a_masked_claim_has_all_its_cards_and_no_other_spec() {
    let give = |parts: &[_]| beside(&claim("one", parts), &[], &[]).unwrap().unwrap();
    let masked = give(&[("x", "amd", 1000, 10), ("y", "b", 1000, 10)]);
    assert_eq!(masked.edits.device_nodes.len(), 2);
    assert!(masked.must_be_alone && give(&[("x", "a", 1000, 1)]).must_be_alone);
    assert!(!give(&[("x", "a", 24000, 1)]).must_be_alone);
}

#[test]
fn amd_claims_get_disjoint_units_and_keep_them() {
    let of = |name, percent| claim(name, &[("x", "a", 1000, 0), ("y", "amd", 1000, percent)]);
    let give = |new: &Claim, before: &[_]| {
        let spec = prepare(new, before, &[], 0).unwrap().unwrap();
        let mask = spec.edits.env.iter().find_map(|it| it.strip_prefix("HSA_CU_MASK="));
        (mask.unwrap_or("none").to_owned(), (new.clone(), Some(spec.limits)))
    };
    let (first, quarter) = give(&of("quarter", 25), &[]);
    let (second, half) = give(&of("half", 50), &[quarter]);
    let masks = [first, second, give(&of("half", 50), &[half]).0, give(&of("none", 0), &[]).0];
    assert_eq!(masks, ["0:0-24", "0:25-74", "0:25-74", "none"]);
}

#[test]
fn an_amd_claim_and_a_container_get_disjoint_units_whichever_is_first() {
    let mut by_limits = Pod::clone(&pod("oak", "amd", 1000, false));
    let record = json!({"version": 1, "containers": {"main": [{"id": "amd", "memoryMiB": 1000, "computeThousandths": 250}]}});
    by_limits.metadata.annotations =
        Some([("aliquot.dev/assignment".into(), record.to_string())].into());
    let (state, token) = (&mut node(&[by_limits.into()]), Token::fresh());
    node_pods(state).claims.push((token.clone(), claim("it", &[("x", "amd", 1000, 25)])));
    state.observed.specs.insert(token.clone());
    let units = |state: &mut State| {
        let written =
            reconcile(state, Instant::now() + PERIOD).0.into_iter().filter_map(|it| match it {
                Action::File(FileAction::WriteSpec(token, spec)) => Some((token, spec.limits)),
                _ => None,
            });
        state.observed.limits.extend(written.collect::<Vec<_>>());
        BTreeSet::from_iter(
            state.observed.limits.values().map(|it| it.cards[0].compute_units.clone().unwrap()),
        )
    };
    assert_eq!(units(state), ["0-24".to_owned(), "25-49".to_owned()].into());
    state.observed.limits.retain(|it, _| *it == token);
    assert_eq!(units(state).len(), 2);
}
