//! Turns a pod's claims into the request that limits would make, and its assignment into theirs.

use std::collections::BTreeMap;

use aliquot_model::request::selection::List;
use aliquot_model::{Assignment, ClaimDevice, ContainerAsk, Instances, Request, Role, Vendor};
use k8s_openapi::api::resource::v1::{DeviceRequest, ExactDeviceRequest, ResourceClaimSpec};

use super::selector;
use super::wanted::{MIG_CLASS, Wanted, requests, wanted};
use crate::slice::{COMPUTE, DEVICES_A_CLAIM, MEMORY};

/// Why Aliquot does not allocate a pod's claims. Users read it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LeftToKubernetes {
    #[error("the DeviceClass {0} is not one of Aliquot's chart")]
    Class(String),
    #[error("a claim has {0}")]
    Feature(&'static str),
    #[error("a claim has an amount of {0:?}, and Aliquot allocates only memory and compute")]
    Capacity(String),
    #[error("a selector {0}")]
    Selector(String),
    #[error("its requests for {0} GPUs differ in their class or selectors")]
    Unlike(Vendor),
    #[error("it is a gang's member, and has a claim that is not from a template")]
    NamedInGang,
    #[error("it has GPU limits too")]
    Limits,
}

/// The name of a pod's entry in `resourceClaims`, and its claim.
type Ask<'a> = (&'a str, &'a ResourceClaimSpec);

/// Adds the claims to the pod's own request. Each of their requests stands as a container, named
/// `ENTRY/REQUEST`, that runs all along.
pub fn request<'a>(
    mut pod: Request,
    claims: impl IntoIterator<Item = Ask<'a>>,
) -> Result<Request, LeftToKubernetes> {
    if !pod.is_empty() {
        return Err(LeftToKubernetes::Limits);
    }
    let mut kinds = BTreeMap::new();
    for (entry, spec) in claims {
        if spec.devices.iter().any(|it| it.constraints.as_ref().is_some_and(|it| !it.is_empty())) {
            return Err(LeftToKubernetes::Feature("constraints"));
        }
        requests(spec).next().ok_or(LeftToKubernetes::Feature("no request"))?;
        let counts = wanted(spec).into_iter().map(|it| it.count as usize);
        if counts.fold(0, usize::saturating_add) > DEVICES_A_CLAIM {
            return Err(LeftToKubernetes::Feature("more devices than Kubernetes allows"));
        }
        for request in requests(spec) {
            let exact = plain(request)?;
            let wanted = Wanted::of(request);
            let wanted =
                wanted.ok_or_else(|| LeftToKubernetes::Class(exact.device_class_name.clone()))?;
            let texts = exact.selectors.iter().flatten().filter_map(|it| it.cel.as_ref());
            let kind = (wanted.class, Vec::from_iter(texts.map(|it| &it.expression)));
            if *kinds.entry(wanted.vendor).or_insert(kind.clone()) != kind {
                return Err(LeftToKubernetes::Unlike(wanted.vendor));
            }
            let container = format!("{entry}/{}", request.name);
            pod.asks.push(ContainerAsk { container, role: Role::App, ask: wanted.ask() });
        }
    }
    (pod.constraints.by_claim, pod.constraints.instances) = (true, Instances::Never);
    for (vendor, (class, texts)) in kinds {
        if class == MIG_CLASS {
            pod.constraints.instances = Instances::Only;
        }
        for text in texts {
            let selector = selector::compile(text).map_err(LeftToKubernetes::Selector)?;
            pod.constraints.lists.push(List::of_selector(vendor, selector));
        }
    }
    Ok(pod)
}

fn plain(request: &DeviceRequest) -> Result<&ExactDeviceRequest, LeftToKubernetes> {
    let exact = request.exactly.as_ref().ok_or(LeftToKubernetes::Feature("firstAvailable"))?;
    let mut amounts = exact.capacity.iter().flat_map(|it| it.requests.iter().flatten());
    if let Some((other, _)) = amounts.find(|(it, _)| *it != MEMORY && *it != COMPUTE) {
        return Err(LeftToKubernetes::Capacity(other.clone()));
    }
    let features = [
        (
            "allocationMode: All",
            exact.allocation_mode.as_ref().is_some_and(|it| it != "ExactCount"),
        ),
        ("adminAccess", exact.admin_access == Some(true)),
        ("tolerations", exact.tolerations.as_ref().is_some_and(|it| !it.is_empty())),
    ];
    let found = features.into_iter().find(|(_, is_there)| *is_there);
    found.map_or(Ok(exact), |(name, _)| Err(LeftToKubernetes::Feature(name)))
}

/// What the assignment that came of a [`request`] gives the claim of one entry.
pub fn parts(assignment: &Assignment, entry: &str) -> Vec<ClaimDevice> {
    let mut parts = Vec::new();
    for (container, grants) in &assignment.containers {
        if let Some((_, request)) = container.split_once('/').filter(|it| it.0 == entry) {
            let part = |grant| ClaimDevice { request: request.to_owned(), grant, is_admin: false };
            parts.extend(grants.iter().cloned().map(part));
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use aliquot_model::{Compute, Memory, Mib};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn read(requests: &[Value]) -> Result<Request, LeftToKubernetes> {
        let named = requests.iter().map(|it| json!({"name": "gpu", "exactly": it}));
        let spec = from_value(json!({"devices": {"requests": Vec::from_iter(named)}})).unwrap();
        request(Request::default(), [("own", &spec)])
    }

    fn of(class: &str, amounts: Value) -> Value {
        json!({"deviceClassName": format!("{class}.aliquot.dev"), "capacity": {"requests": amounts}})
    }

    #[test]
    fn a_request_has_the_defaults_of_the_slice() {
        let amount = |mib| Memory::Amount(Mib(mib));
        let cases = [
            ("nvidia", json!({}), Memory::ALL, 1000),
            ("nvidia", json!({"memory": "8Gi"}), amount(8192), 10),
            ("nvidia", json!({"memory": "1G", "compute": "0"}), amount(954), 10),
            ("nvidia", json!({"compute": "30"}), Memory::ALL, 300),
            ("amd", json!({"memory": "8Gi"}), amount(8192), 1000),
            ("mig", json!({}), amount(1), 0),
        ];
        for (class, amounts, memory, compute) in cases {
            let ask = read(&[of(class, amounts.clone())]).unwrap().asks[0].ask;
            assert_eq!((ask.memory, ask.compute), (memory, Compute(compute)), "{class} {amounts}");
        }
    }

    #[test]
    fn what_limits_could_not_say_is_left_to_kubernetes() {
        let with = |key: &str, value: Value| {
            let mut request = of("nvidia", json!({}));
            request[key] = value;
            request
        };
        let selecting = with("selectors", json!([{"cel": {"expression": "true"}}]));
        let cases = [
            (vec![with("deviceClassName", "nic.example.com".into())], "nic.example.com"),
            (vec![with("allocationMode", "All".into())], "allocationMode"),
            (vec![with("count", 33.into())], "more devices"),
            (vec![with("adminAccess", true.into())], "adminAccess"),
            (vec![of("nvidia", json!({"mem": "1Gi"}))], "amount of \"mem\""),
            (vec![of("nvidia", json!({})), of("mig", json!({}))], "differ"),
            (vec![of("nvidia", json!({})), selecting.clone()], "differ"),
        ];
        for (requests, cause) in cases {
            assert!(read(&requests).unwrap_err().to_string().contains(cause), "{cause}");
        }
        assert!(read(&[selecting.clone(), selecting, of("amd", json!({}))]).is_ok());
    }
}
