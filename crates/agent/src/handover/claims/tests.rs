use std::sync::Arc;

use aliquot_core::assignment::Grant;
use aliquot_core::compute_units::Layout;
use aliquot_core::dra;
use aliquot_core::inventory::{DeviceId, Vendor};
use aliquot_core::units::{Compute, Mib};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::decide::{admit, delivery};
use super::*;
use crate::handover::decide::Withheld;
use crate::handover::tests::{gpu, pod};
use crate::tenants::live;

/// Each part is a request, a card, its MiB and its percent.
fn claim(name: &str, parts: &[(&str, &str, u64, u8)]) -> Allocation {
    let part = |&(request, card, memory, percent): &(&str, &str, u64, u8)| {
        let share = dra::share(Mib(24000), Some((Mib(memory), Compute::from_percent(percent))));
        let grant = Grant { id: DeviceId(card.into()), share };
        Part { request: request.into(), grant, is_admin: false }
    };
    Allocation {
        namespace: "default".into(),
        name: name.into(),
        parts: parts.iter().map(part).collect(),
    }
}

fn survey() -> Survey {
    let mut amd = gpu("amd", 2);
    amd.device.vendor = Vendor::Amd;
    amd.compute_units = Some(Layout { order: 0, units: 100, are_paired: false, dies: 1 });
    Survey { gpus: vec![gpu("a", 0), gpu("b", 1), amd], ..Survey::default() }
}

fn verdict(new: &Allocation, before: &[Allocation], pods: &[Arc<Pod>]) -> Result<(), Refused> {
    let token = Token::fresh();
    let of = |it: &Allocation| (if it == new { token.clone() } else { Token::fresh() }, it.clone());
    let (claims, pods) = (before.iter().map(of).collect(), live(pods.to_vec()));
    admit(&token, new, &Tenants { claims, pods, ..Tenants::default() }, &[], &survey())
}

#[test]
fn a_claim_waits_for_whoever_still_has_its_room_and_is_prepared_again_at_once() {
    let (old, new) =
        (claim("old", &[("gpu", "a", 20000, 100)]), claim("new", &[("gpu", "a", 4001, 0)]));
    let is_occupied = |verdict| matches!(verdict, Err(Refused::Occupied { .. }));
    assert!(is_occupied(verdict(&new, std::slice::from_ref(&old), &[])));
    assert_eq!(verdict(&new, &[old.clone(), new.clone()], &[]), Ok(()));
    let small = claim("small", &[("gpu", "a", 4000, 1)]);
    assert!(is_occupied(verdict(&small, &[old], &[])), "all the compute keeps it off");
    assert_eq!(verdict(&small, &[claim("most", &[("gpu", "a", 20000, 99)])], &[]), Ok(()));

    assert!(is_occupied(verdict(&new, &[], &[pod("runs", "a", 1, true)])));
    assert_eq!(
        verdict(&new, &[], &[pod("waits", "a", 1, false), pod("apart", "b", 1, true)]),
        Ok(())
    );
    assert_eq!(verdict(&claim("bytes", &[("gpu", "a", 1, 0)]), &[], &[]), Err(Refused::Bytes));
}

#[test]
fn a_container_that_would_lose_a_cap_does_not_start() {
    let user = |resources: Value| {
        let named = ["one", "two"].map(|name| json!({"name": name, "resourceClaimName": name}));
        let spec = json!({"resourceClaims": named, "containers": [{"name": "main", "resources": resources}]});
        [Arc::new(serde_json::from_value(json!({"spec": spec})).unwrap())]
    };
    let refused =
        |tangle: fn(String) -> Tangle| Err(Withheld::Tangle(tangle("main".into())).into());
    let both = user(json!({"claims": [{"name": "one"}, {"name": "two"}]}));
    let [share, whole] = [1000, 24000].map(|memory| [claim("one", &[("gpu", "a", memory, 0)])]);
    let second = claim("two", &[("gpu", "b", 24000, 0)]);
    assert_eq!(verdict(&second, &share, &both), refused(Tangle::Claims));
    assert_eq!(verdict(&second, &whole, &both), Ok(()));

    let mixed = user(json!({"claims": [{"name": "two"}], "limits": {"nvidia.com/gpu": 1}}));
    assert_eq!(verdict(&second, &[], &mixed), refused(Tangle::Limits));
}

#[test]
fn a_container_with_part_of_a_masked_claim_has_all_its_cards_and_no_other_spec() {
    let give = |parts: &[_]| delivery(&claim("one", parts), None, Vec::new, &survey()).unwrap();
    let masked = give(&[("x", "amd", 1000, 10), ("y", "b", 1000, 10)]);
    assert_eq!(masked.edits.device_nodes.len(), 2);
    assert!(masked.must_be_alone && give(&[("x", "a", 1000, 1)]).must_be_alone);
    assert!(!give(&[("x", "a", 24000, 1)]).must_be_alone);
}

#[test]
fn a_damaged_record_is_named_and_hides_no_other() {
    let root = tempfile::tempdir().unwrap();
    let (host, [whole, damaged]) = (HostRoot::new(root.path()), [(); 2].map(|()| Token::fresh()));
    let held = claim("held", &[("gpu", "a", 1000, 10)]);
    replace(&record(&host, &whole), held.encode().as_bytes()).unwrap();
    replace(&record(&host, &damaged), b"\xff").unwrap();
    assert_eq!(prepared(&host), (vec![(whole, held)], vec![damaged]));
}

#[test]
fn amd_claims_get_disjoint_units_and_keep_them() {
    let give = |percent, earlier, others: &[_]| {
        let both = claim("it", &[("x", "a", 1000, 0), ("y", "amd", 1000, percent)]);
        let delivery = delivery(&both, earlier, || others.to_vec(), &survey()).unwrap();
        let mask = delivery.edits.env.iter().find_map(|it| it.strip_prefix("HSA_CU_MASK="));
        (mask.unwrap_or("none").to_owned(), delivery.limits)
    };
    let (first, limits) = give(25, None, &[]);
    let (second, kept) = give(50, None, &[limits]);
    let masks = [first, second, give(50, Some(kept), &[]).0, give(0, None, &[]).0];
    assert_eq!(masks, ["0:0-24", "0:25-74", "0:25-74", "none"]);
}
