//! What a namespace may hold.

use aliquot_model::Dimension::{self, Compute, Memory as Mebibytes};
use aliquot_model::Quota;
use aliquot_model::fixtures::quota;
use aliquot_model::request::selector::Requirement;

use super::*;

fn capped(sizes: &[u64], dimension: Dimension, limit: u128) -> ClusterState {
    let mut cluster = ash(sizes);
    cluster.set_quota("", "team", quota(dimension, limit));
    cluster
}

#[test]
fn a_pod_is_charged_for_each_of_its_cards() {
    let mut cluster = capped(&[16000; 2], Mebibytes, 4096);
    place(&mut cluster, &app(Ask { count: 2, ..share(2048, 0) })).unwrap();
    assert_eq!(
        place(&mut cluster, &app(share(1, 0))).unwrap_err(),
        "quota \"team\" has 0 MiB left, of 4096 MiB (its key), and the pod needs 1 MiB"
    );
    let mut elsewhere = app(share(1, 0));
    elsewhere.scope.namespace = "other".into();
    assert!(place(&mut cluster, &elsewhere).is_ok());
    cluster.release(&Uid("0".into()));
    assert!(place(&mut cluster, &app(share(4096, 0))).is_ok());
}

#[test]
fn every_kind_of_request_is_charged_what_it_comes_to() {
    let half = Ask { memory: Memory::Percent(50), ..share(1, 0) };
    let step = (Init, share(6000, 30));
    let cases = [
        (app(whole(1)), Mebibytes, 16000),
        (app(whole(2)), Compute, 2000),
        (app(half), Mebibytes, 8000),
        (pod(&[step, step, (App, share(1000, 10))]), Mebibytes, 6000),
        (pod(&[(Sidecar, share(1000, 10)), step, (App, share(1000, 10))]), Compute, 400),
    ];
    for (request, dimension, charge) in cases {
        assert!(place(&mut capped(&[16000; 2], dimension, charge), &request).is_ok());
        let refusal = place(&mut capped(&[16000; 2], dimension, charge - 1), &request).unwrap_err();
        assert!(refusal.starts_with("quota"), "{refusal}");
    }
}

#[test]
fn a_percentage_goes_to_a_card_that_the_quota_can_pay_for() {
    let half = Ask { memory: Memory::Percent(50), ..share(1, 0) };
    let mut cluster = capped(&[40000, 16000], Mebibytes, 10000);
    place(&mut cluster, &annotated("nvidia.com/use-gpuindexes=1", share(1000, 0))).unwrap();
    let request = annotated("hami.io/gpu-scheduler-policy=spread", half);
    assert_eq!(place(&mut cluster, &request).unwrap(), "ash 1");
}

#[test]
fn a_cap_of_zero_keeps_out_its_vendors_pods_and_no_others() {
    let mut inventory = cards(&[100, 100]);
    inventory.devices[1].vendor = Vendor::Amd;
    let mut cluster = fleet(&[("ash", inventory)]);
    cluster.set_quota("", "team", quota(Compute, 0));
    assert!(place(&mut cluster, &app(share(1, 0))).unwrap_err().contains("allows no NVIDIA GPU"));
    assert!(place(&mut cluster, &app(Ask { vendor: Vendor::Amd, ..whole(1) })).is_ok());
}

#[test]
fn all_quotas_apply_and_each_only_to_its_scope() {
    let mut cluster = capped(&[1000], Mebibytes, 300);
    let rule = Requirement::new("PriorityClass", "NotIn", Some(&["high".into()]));
    cluster.set_quota("", "others", Quota { rules: vec![rule], ..quota(Mebibytes, 100) });
    let mut next = |class: &str, memory| {
        let mut request = app(share(memory, 0));
        request.scope.scopes.insert("PriorityClass".into(), class.into());
        place(&mut cluster, &request)
    };
    assert!(next("high", 150).is_ok() && next("low", 100).is_ok());
    assert!(next("low", 1).unwrap_err().contains("\"others\""));
    assert!(next("high", 51).unwrap_err().contains("\"team\""));
}

#[test]
fn a_count_caps_cards_shares_and_instances_but_for_a_profile_with_its_own_cap() {
    let (_, profile) = Profile::of_resource("nvidia.com/mig-1g.5gb").unwrap();
    let by_name = app(Ask { profile: Some(profile), ..whole(1) });
    let by_mode = annotated("nvidia.com/vgpu-mode=mig", share(500, 0));
    let under = |caps: &[(Dimension, u128)]| {
        let mut inventory = cards(&[40000; 3]);
        cut(&mut inventory, 2, &[("1g.5gb", 5000); 3]);
        let mut cluster = fleet(&[("ash", inventory)]);
        for (dimension, limit) in caps {
            cluster.set_quota("", &format!("{dimension:?}"), quota(*dimension, *limit));
        }
        let pods = [&app(whole(1)), &app(share(1, 0)), &by_mode, &by_name];
        pods.map(|request| place(&mut cluster, request).is_ok())
    };
    let (count, of_profile) = (Dimension::Count, Dimension::CountOf(profile));
    assert_eq!(under(&[(count, 0)]), [false; 4]);
    assert_eq!(under(&[(count, 3)]), [true, true, true, false]);
    assert_eq!(under(&[(of_profile, 0)]), [true, true, false, false]);
    assert_eq!(under(&[(count, 0), (of_profile, 1)]), [false, false, true, false]);
}
