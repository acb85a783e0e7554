use std::sync::Arc;

use aliquot_core::assignment::{Grant, Share};
use aliquot_core::inventory::{Device, DeviceId, Index, Minor, Vendor};
use aliquot_core::units::{Compute, Mib};
use aliquot_devices::{DeviceNode, Gpu};
use aliquot_usage::Limits;
use serde_json::json;

use super::decide::{Delivery, Withheld, delivery};
use super::*;

pub fn gpu(id: &str, minor: u32) -> Gpu {
    let path = format!("/dev/nvidia{minor}");
    let device = Device::new(
        DeviceId(id.into()),
        Vendor::Nvidia,
        Index(0),
        Minor(minor),
        String::new(),
        Mib(24000),
    );
    Gpu::new(device, vec![DeviceNode { path: path.clone().into(), host_path: path.into() }])
}

fn entry(uid: &str, container: &str) -> Entry {
    let (pod, container, resource) =
        (PodUid(uid.into()), container.into(), "nvidia.com/gpu".into());
    Entry { pod, container, resource, slots: BTreeSet::new(), token: Token::fresh() }
}

pub fn pod(uid: &str, card: &str, memory: u64, has_run: bool) -> Arc<Pod> {
    let grant = json!({"id": card, "memoryMiB": memory, "computeThousandths": 0});
    let record = json!({"version": 1, "containers": {"main": [grant]}}).to_string();
    let pod = json!({
        "metadata": {"uid": uid, "annotations": {"aliquot.dev/assignment": record}},
        "spec": {"nodeName": "ash", "containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": 1}}}]},
        "status": {"containerStatuses": [{"name": "main", "restartCount": i32::from(has_run)}]},
    });
    Arc::new(serde_json::from_value(pod).unwrap())
}

/// The device nodes that `container` of the pod `uid` gets, on a node with the cards `a` and `b`.
fn nodes(
    uid: &str,
    container: &str,
    pods: &[Arc<Pod>],
    prepared: &[&str],
) -> Result<Vec<String>, Withheld> {
    let survey = Survey { gpus: vec![gpu("a", 2), gpu("b", 0)], ..Survey::default() };
    let entries: Vec<_> = prepared.iter().map(|uid| entry(uid, "main")).collect();
    let prepared: Vec<_> =
        entries.iter().map(|entry| (entry, Limits { cards: Vec::new() })).collect();
    let tenants = Tenants { pods: live(pods.to_vec()), ..Tenants::default() };
    let edits = delivery(&entry(uid, container), &tenants, &prepared, &survey)?.edits;
    Ok(edits.device_nodes.iter().map(|node| node.path.display().to_string()).collect())
}

#[test]
fn a_container_gets_only_what_its_record_names() {
    let pods = [pod("oak", "a", 1, false), pod("elm", "gone", 1, false)];
    assert_eq!(nodes("oak", "main", &pods, &[]).unwrap(), ["/dev/nvidia2"]);
    assert_eq!(
        nodes("oak", "other", &pods, &[]),
        Err(Withheld::Unassigned { container: "other".into() })
    );
    assert_eq!(nodes("elm", "main", &pods, &[]), Err(Withheld::Missing(DeviceId("gone".into()))));
}

#[test]
fn on_an_overbooked_card_the_pod_that_came_second_waits() {
    let overbooked = Err(Withheld::Overbooked(DeviceId("a".into())));
    let fresh = [pod("oak", "a", 20000, false), pod("fir", "a", 4001, false)];
    assert!(nodes("fir", "main", &fresh, &[]).is_ok(), "neither has been admitted yet");
    assert_eq!(nodes("fir", "main", &fresh, &["oak"]), overbooked);
    assert!(nodes("oak", "main", &fresh, &["oak", "fir"]).is_ok(), "a restart is never refused");

    let after_a_reboot = [pod("oak", "a", 20000, true), pod("fir", "a", 4001, false)];
    assert_eq!(nodes("fir", "main", &after_a_reboot, &[]), overbooked);
    assert!(nodes("oak", "main", &after_a_reboot, &[]).is_ok());
}

#[test]
fn only_our_own_tokens_become_file_names() {
    let token = Token::fresh();
    let name = &allocation(&token, true).cdi_devices[0].name;
    assert_eq!(Token::from_cdi_name(name), Some(token));
    for name in ["nvidia.com/gpu=0", "aliquot.dev/gpu=../../../../../../../../etc/cron"] {
        assert_eq!(Token::from_cdi_name(name), None);
    }
}

#[test]
fn a_pod_that_was_on_its_way_does_not_join_a_claim_on_its_card() {
    let claim = r#"{"version":1,"namespace":"","name":"","parts":[{"request":"","id":"a","memoryMiB":9,"computeThousandths":0}]}"#;
    let claims = vec![(Token::fresh(), aliquot_core::record::Record::decode(claim).unwrap())];
    let tenants = Tenants { pods: live([pod("oak", "a", 9, false)]), claims, ..Tenants::default() };
    let survey = Survey { gpus: vec![gpu("a", 0)], ..Survey::default() };
    let verdict = delivery(&entry("oak", "main"), &tenants, &[], &survey);
    assert_eq!(verdict, Err(Withheld::Overbooked(DeviceId("a".into()))));
}

#[test]
fn a_pod_waits_for_the_containers_of_a_deleted_pod_and_is_not_evicted_for_them() {
    let survey = Survey { gpus: vec![gpu("a", 0)], ..Survey::default() };
    let verdict = |memory| {
        let limits = "aliquot-limits 1\nid=a memoryMiB=20000 computeThousandths=0".parse().unwrap();
        let lingering = Lingering { limits: vec![limits], ..Lingering::default() };
        let tenants = Tenants {
            pods: live([pod("oak", "a", memory, false)]),
            lingering,
            ..Tenants::default()
        };
        delivery(&entry("oak", "main"), &tenants, &[], &survey).err()
    };
    assert_eq!([4000, 4001].map(verdict), [None, Some(Withheld::Lingering(DeviceId("a".into())))]);
}

#[test]
fn a_share_that_could_not_load_the_limiter_does_not_start() {
    let verdict = |memory, is_noexec| {
        let mut pod = Pod::clone(&pod("oak", "a", memory, false));
        pod.spec.as_mut().unwrap().host_users = Some(false);
        let tenants = Tenants { pods: live([pod.into()]), ..Tenants::default() };
        let survey = Survey { gpus: vec![gpu("a", 0)], is_noexec, ..Survey::default() };
        delivery(&entry("oak", "main"), &tenants, &[], &survey).err()
    };
    assert_eq!([verdict(9, true), verdict(9, false)], [Some(Withheld::Noexec), None]);
}

#[test]
fn a_cap_allows_for_the_drivers_memory_and_is_hard_where_the_administrator_says() {
    let limits = |hard_compute_cap| {
        let mut card = gpu("a", 0);
        card.device.driver_memory = Mib(480);
        let survey = Survey { gpus: vec![card], hard_compute_cap, ..Survey::default() };
        let grants =
            [Grant { id: DeviceId("a".into()), share: Share::new(Mib(12000), Compute(300)) }];
        let given = Delivery::new(&grants, ("", Compute::NONE), &survey, |_, _| None).unwrap();
        (given.limits.cards[0].memory_mib, given.limits.cards[0].ceiling_thousandths)
    };
    assert_eq!([false, true].map(limits), [(11760, None), (11760, Some(300))]);
}
