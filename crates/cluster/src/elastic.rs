//! The annotations by which a pod asks to be resized, to borrow memory, or to give way when idle.

use std::time::Duration;

use aliquot_model::request::constraints::BadAnnotation;
use aliquot_model::request::resize;
use aliquot_model::{Assignment, Memory, Mib, Record, Request, Role, Vendor, Wish};
use jiff::{Span, SpanRelativeTo};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

pub const RESIZE: &str = "aliquot.dev/resize";
pub const MEMORY_LIMIT: &str = "aliquot.dev/memory-limit";
pub const RECLAIM_WHEN_IDLE: &str = "aliquot.dev/reclaim-when-idle";

fn text<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.annotations.as_ref()?.get(key).map(|it| it.trim()).filter(|it| !it.is_empty())
}

fn bad(key: &str) -> impl Fn(String) -> BadAnnotation {
    move |cause| BadAnnotation { annotation: key.to_owned(), cause }
}

/// The most that each of the pod's shares may use of its card, while that is free.
pub fn memory_limit(pod: &ObjectMeta) -> Result<Option<Mib>, BadAnnotation> {
    text(pod, MEMORY_LIMIT).map(resize::memory).transpose().map_err(bad(MEMORY_LIMIT))
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let span = text
        .parse::<Span>()
        .ok()
        .and_then(|it| it.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    let duration = span.and_then(|it| Duration::try_from(it).ok()).filter(|it| !it.is_zero());
    duration
        .ok_or_else(|| format!("{text:?} is not a length of time; write it as in 30m, 2h or 3d"))
}

/// What a pod or a Namespace says, if it says anything. `never` is `Some(None)`.
pub fn reclaim_after(metadata: &ObjectMeta) -> Result<Option<Option<Duration>>, BadAnnotation> {
    let label = || Some(metadata.labels.as_ref()?.get(RECLAIM_WHEN_IDLE)?.as_str());
    let read = |text: &str| {
        if text.eq_ignore_ascii_case("never") { Ok(None) } else { duration(text).map(Some) }
    };
    text(metadata, RECLAIM_WHEN_IDLE)
        .or_else(label)
        .map(read)
        .transpose()
        .map_err(bad(RECLAIM_WHEN_IDLE))
}

/// Returns a warning, for a limit that lets no container borrow.
pub fn check(pod: &ObjectMeta, request: &Request) -> Result<Option<String>, BadAnnotation> {
    reclaim_after(pod)?;
    let Some(limit) = memory_limit(pod)? else { return Ok(None) };
    let could_borrow = request.asks.iter().map(|each| each.ask).any(|ask| {
        ask.vendor == Vendor::Nvidia && ask.memory != Memory::ALL && ask.memory.of(Mib(1)) < limit
    });
    Ok((!could_borrow).then(|| {
        format!("annotation {MEMORY_LIMIT}: {limit} has no effect, as no container has a smaller share of an NVIDIA card")
    }))
}

pub fn wish(pod: &ObjectMeta) -> Option<Result<Wish, String>> {
    text(pod, RESIZE).map(str::parse)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ResizeState {
    /// It takes only a moment more.
    Applying,
    /// It is granted once its `reason` no longer holds.
    Deferred,
    Refused,
    Done,
}

/// What has come of a wish. It only informs, so it does no harm that a tenant can write it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResizeStatus {
    /// The annotation that it answers.
    pub asked: String,
    pub state: ResizeState,
    pub reason: String,
}

impl Record for ResizeStatus {
    const NAME: &'static str = "aliquot.dev/resize-status";
    const VERSION: u32 = 1;
}

/// The workloads that have lately lost an idle pod, each with the second until which it has nobody evicted.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GaveWay {
    pub workloads: std::collections::BTreeMap<String, i64>,
}

impl Record for GaveWay {
    const NAME: &'static str = "gave-way";
    const VERSION: u32 = 1;
}

/// All that the scheduler needs of a pod that asks for other sizes, or has had some.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resize {
    /// Empty if the annotation has been removed.
    pub asked: String,
    pub status: Option<ResizeStatus>,
    pub assignment: Assignment,
    /// The pod's, in start order.
    pub containers: Vec<(String, Role)>,
    pub request: Request,
    /// The pod's `resourceVersion`.
    pub version: u64,
}

impl Resize {
    pub fn read<'a>(
        pod: &ObjectMeta,
        assignment: Assignment,
        containers: impl Iterator<Item = (&'a str, Role)>,
        request: &Request,
    ) -> Option<Self> {
        let asked = text(pod, RESIZE).or((assignment.revision() > 0).then_some(""))?.to_owned();
        Some(Self {
            asked,
            status: crate::object::record(pod).and_then(Result::ok),
            assignment,
            containers: containers.map(|(name, role)| (name.to_owned(), role)).collect(),
            request: request.clone(),
            version: pod.resource_version.as_ref()?.parse().ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_time_is_read_from_an_annotation_or_a_label_and_a_bare_number_is_refused() {
        let read = |metadata| reclaim_after(&serde_json::from_value(metadata).unwrap());
        let of = |text| read(json!({"annotations": {RECLAIM_WHEN_IDLE: text}}));
        let hours = |count: u64| Ok(Some(Some(Duration::from_secs(count * 3600))));
        assert_eq!(
            [of("2h"), of(" 120m "), of("3d"), of("Never")],
            [hours(2), hours(2), hours(72), Ok(Some(None))]
        );
        assert_eq!(
            [read(json!({"labels": {RECLAIM_WHEN_IDLE: "2h"}})), read(json!({}))],
            [hours(2), Ok(None)]
        );
        let sample = r#"{"version":1,"workloads":{"ml/notebook":1798675200}}"#;
        assert_eq!(GaveWay::decode(sample).unwrap().encode(), sample);
        assert!(["2", "-2h", "0s", "true"].into_iter().all(|it| of(it).is_err()));
    }
}
