//! Manifests whose containers report what they were given, and the judging of those reports.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_model::{Assignment, Grant, Inventory, Record, Vendor};
use aliquot_usage::{CardLimit, Limits};
use serde_json::{Value, json};

use crate::testbed::Testbed;

/// Prints `node PATH MAJOR:MINOR`, `file PATH` and the limits file, then `end`.
const REPORT: &str = r#"
    for it in /dev/nvidia* /dev/nvidia-caps/* /dev/kfd /dev/dri/*; do
      [ -c $it ] && echo node $it $((0x$(stat -c %t $it))):$((0x$(stat -c %T $it)))
    done
    find /usr/lib /usr/local/nvidia -name 'libcuda*' -exec echo file {} ';' 2>/dev/null
    sed 's/^/limit /' /etc/aliquot/limits 2>/dev/null
    echo >> /etc/aliquot/limits 2>/dev/null && echo writable
    echo mask $HSA_CU_MASK
    sed 's/^/preload /' /etc/ld.so.preload 2>/dev/null
    echo env $NVIDIA_VISIBLE_DEVICES
    echo end
"#;

/// An init container. `limits` are written as `nvidia.com/gpu=1 nvidia.com/gpumem=3000`.
pub fn step(name: &str, limits: &str) -> Value {
    let limits: BTreeMap<_, _> =
        limits.split_whitespace().filter_map(|it| it.split_once('=')).collect();
    let script = format!("exec 2>/dev/null; {REPORT}");
    json!({"name": name, "image": "busybox:1.37", "command": ["sh", "-c", script], "resources": {"limits": limits}})
}

/// It reports, and then runs until it is killed.
pub fn container(name: &str, limits: &str) -> Value {
    let mut container = step(name, limits);
    container["command"][2] =
        format!("{} exec sleep inf", container["command"][2].as_str().unwrap()).into();
    container
}

pub fn pod(name: &str, inits: &[Value], containers: &[Value]) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "initContainers": inits, "containers": containers, "terminationGracePeriodSeconds": 1,
    }})
}

pub fn simple(name: &str, limits: &str) -> Value {
    pod(name, &[], &[container("main", limits)])
}

pub fn deployment(replicas: u32, pod: &Value) -> Value {
    let labels = json!({"app": name(pod)});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": pod["metadata"], "spec": {
        "replicas": replicas, "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod["spec"]},
    }})
}

pub fn list(items: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
}

pub fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

/// All its containers are up, sidecars included.
pub fn is_running(pod: &Value) -> bool {
    let statuses = pod["status"]["containerStatuses"].as_array();
    pod["status"]["phase"] == "Running"
        && statuses.is_some_and(|all| all.iter().all(|it| it["state"]["running"].is_object()))
}

pub fn running(pods: &[Value]) -> usize {
    pods.iter().filter(|pod| is_running(pod)).count()
}

pub fn names_running(pods: &[Value]) -> Vec<&str> {
    pods.iter().filter(|pod| is_running(pod)).map(name).collect()
}

/// `now` has the pod, with the same container, and nobody has begun to delete it.
pub fn assert_is_undisturbed(pod: &Value, now: &[Value]) {
    let container = |pod: &Value| pod["status"]["containerStatuses"][0]["containerID"].clone();
    let now = now.iter().find(|it| name(it) == name(pod)).unwrap_or(&Value::Null);
    let is_kept = is_running(now) && now["metadata"]["deletionTimestamp"].is_null();
    assert!(is_kept && container(now) == container(pod), "{} was disturbed: {now:#}", name(pod));
}

pub fn assignment(pod: &Value) -> Assignment {
    let record = pod["metadata"]["annotations"][Assignment::NAME].as_str();
    record.map(|text| Assignment::decode(text).unwrap()).unwrap_or_default()
}

pub struct Report(String);

impl Report {
    pub fn of(testbed: &Testbed, pod: &str, container: &str) -> Self {
        let log = || {
            Ok(Some(testbed.kubectl(&["logs", pod, "-c", container])?)
                .filter(|log| log.ends_with("end\n")))
        };
        Self(testbed.until(&format!("the report of {pod}/{container}"), log).unwrap())
    }

    pub fn lines(&self, kind: &str) -> Vec<&str> {
        self.0.lines().filter_map(|line| line.strip_prefix(kind)).map(str::trim).collect()
    }

    pub fn limits(&self) -> Option<Limits> {
        let lines = self.lines("limit ");
        (!lines.is_empty()).then(|| lines.join("\n").parse().unwrap())
    }
}

/// Each container has exactly the device nodes and the limits of its own record, and no more.
pub fn assert_holds_its_record(testbed: &Testbed, inventory: &Inventory, pod: &Value) {
    let assignment = assignment(pod);
    for spec in ["initContainers", "containers"]
        .iter()
        .filter_map(|list| pod["spec"][list].as_array())
        .flatten()
    {
        let container = spec["name"].as_str().unwrap();
        let (report, who) =
            (Report::of(testbed, name(pod), container), format!("{}/{container}", name(pod)));
        let grants = assignment.containers.get(container).map_or(&[][..], Vec::as_slice);

        let limits = spec["resources"]["limits"].as_object().into_iter().flatten();
        assert_eq!(grants.len(), limits.map(|(name, it)| cards(name, it)).sum::<usize>(), "{who}");
        let expected: BTreeSet<_> =
            grants.iter().flat_map(|grant| nodes(inventory, grant)).collect();
        assert_eq!(
            report.lines("node ").into_iter().map(String::from).collect::<BTreeSet<_>>(),
            expected,
            "{who}"
        );

        let limit = |Grant { id, share }: &Grant| CardLimit {
            id: id.0.clone(),
            memory_mib: share.memory.0,
            compute_thousandths: share.compute.0,
            ceiling_thousandths: share.ceiling.map(|it| it.0),
            ..CardLimit::default()
        };
        let limits =
            (!grants.is_empty()).then(|| Limits { cards: grants.iter().map(limit).collect() });
        let mut reported = report.limits();
        // These are not in the assignment, and have tests of their own.
        for card in reported.iter_mut().flat_map(|it| &mut it.cards) {
            (card.compute_units, card.priority, card.kfd_id) = (None, None, None);
        }
        assert_eq!(reported, limits, "{who}");
        assert!(report.lines("writable").is_empty(), "{who}");
        assert_eq!(report.lines("env"), ["void"], "{who}");
    }
}

pub fn with_image(mut pod: Value, image: &str) -> Value {
    pod["spec"]["containers"][0]["image"] = json!(image);
    pod
}

/// How many cards one limit asks for, worked out without the product's own code.
fn cards(resource: &str, limit: &Value) -> usize {
    let count = || limit.as_str().unwrap().parse::<usize>().unwrap();
    let is_count = ["/gpu", "-number"].iter().any(|end| resource.ends_with(end))
        || ["/mig-", "px_nps"].iter().any(|part| resource.contains(part));
    match resource {
        "tencent.com/vcuda-core" => count().div_ceil(100),
        _ if is_count => count(),
        _ => 0,
    }
}

fn nodes(inventory: &Inventory, grant: &Grant) -> Vec<String> {
    let device = inventory.device(&grant.id).unwrap();
    let minor = device.minor.0;
    let mut nodes = match device.vendor {
        Vendor::Nvidia => vec![
            format!("/dev/nvidia{minor} 195:{minor}"),
            "/dev/nvidiactl 195:255".into(),
            "/dev/nvidia-uvm 510:0".into(),
            "/dev/nvidia-uvm-tools 510:1".into(),
        ],
        Vendor::Amd => vec![
            format!("/dev/dri/renderD{minor} 226:{minor}"),
            format!("/dev/dri/card{0} 226:{0}", minor - 127),
            "/dev/kfd 235:0".into(),
        ],
    };
    if device.is_instance() {
        // A made-up instance's id ends in its GPU instance id, and the driver numbers them so.
        let first =
            3 + minor * 135 + 9 * grant.id.0.rsplit('-').next().unwrap().parse::<u32>().unwrap();
        nodes.extend(
            [first, first + 1].map(|cap| format!("/dev/nvidia-caps/nvidia-cap{cap} 511:{cap}")),
        );
    }
    nodes
}

/// The most of a card that a pod holds at one time. An init container runs beside the sidecars
/// before it, and the app containers beside all of them.
fn peak(pod: &Value, amount: impl Fn(&Grant) -> u64) -> u64 {
    let record = assignment(pod).containers;
    let of = |spec: &Value| -> u64 {
        record.get(spec["name"].as_str().unwrap()).into_iter().flatten().map(&amount).sum()
    };
    let list = |name: &str| pod["spec"][name].as_array().into_iter().flatten();
    let (mut sidecars, mut most) = (0, 0);
    for init in list("initContainers") {
        most = most.max(sidecars + of(init));
        sidecars += if init["restartPolicy"] == "Always" { of(init) } else { 0 };
    }
    most.max(sidecars + list("containers").map(of).sum::<u64>())
}

/// Adds up the pods that have not ended, without the product's own code.
pub fn assert_no_card_is_overbooked(inventory: &Inventory, pods: &[Value]) {
    for device in &inventory.devices {
        let booked = |amount: fn(&Grant) -> u64| -> u64 {
            let live = pods.iter().filter(|pod| pod["status"]["phase"] != "Failed");
            live.map(|pod| peak(pod, |it| if it.id == device.id { amount(it) } else { 0 })).sum()
        };
        let (memory, compute) =
            (booked(|it| it.share.memory.0), booked(|it| it.share.compute.0.into()));
        assert!(
            memory <= device.memory.0 && compute <= 1000,
            "{memory} and {compute} of {device:?}"
        );
    }
}
