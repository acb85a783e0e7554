//! Writes a pod's wish for another size, and waits for what comes of it.

use std::time::Duration;

use aliquot_cluster::elastic::{self, RESIZE, ResizeState, ResizeStatus};
use aliquot_cluster::{object, pod};
use aliquot_model::{NewSize, Record};
use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::client::plain;

const POLL: Duration = Duration::from_millis(250);

/// Returns the first answer that is more than "in a moment".
pub async fn resize(
    client: &Client,
    (namespace, name, container): (&str, &str, Option<&str>),
    size: NewSize,
    patience: Duration,
) -> anyhow::Result<ResizeStatus> {
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let read = async || {
        pods.get(name)
            .await
            .map_err(|error| anyhow!("in the namespace {namespace}: {}", plain(&error)))
    };
    let asked = loop {
        let found = read().await?;
        let asked = wish(&found, container, size).with_context(|| format!("{namespace}/{name}"))?;
        // With the version, so that what is asked for another container meanwhile is not lost. An
        // answer to the same words may be an old one.
        let annotations = json!({RESIZE: asked, ResizeStatus::NAME: null});
        let patch = json!({"metadata": {"resourceVersion": found.metadata.resource_version, "annotations": annotations}});
        match pods.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => sleep(POLL).await,
            written => break written.map(|_| asked).map_err(|error| anyhow!(plain(&error)))?,
        }
    };
    let answer = async {
        loop {
            let found = read().await?;
            ensure!(
                !pod::has_ended(&found) && found.metadata.deletion_timestamp.is_none(),
                "the pod is ending"
            );
            let status = object::record::<ResizeStatus>(&found.metadata).and_then(Result::ok);
            match status.filter(|it| it.asked == asked && it.state != ResizeState::Applying) {
                Some(status) => return Ok(status),
                None => sleep(POLL).await,
            }
        }
    };
    timeout(patience, answer).await.ok().context(
        "the request stands, and has no answer yet; see the pod's events, or run `aliquot doctor`",
    )?
}

fn wish(own: &Pod, container: Option<&str>, size: NewSize) -> anyhow::Result<String> {
    ensure!(
        pod::node_name(own).is_some(),
        "it has no node yet; change its limits, and create it again"
    );
    let assignment = pod::assignment(own)
        .context("only a share that Aliquot has placed by a pod's limits can be resized")??;
    let names: Vec<_> = assignment.containers.keys().map(String::as_str).collect();
    let name = match (container, &names[..]) {
        (Some(name), _) if names.contains(&name) => name,
        (None, [only]) => only,
        (Some(name), _) => {
            bail!("it has no container {name:?} with a GPU, only {}", names.join(", "))
        }
        _ => bail!("name one of its containers with a GPU, with -c: {}", names.join(", ")),
    };
    // What was refused would keep all else from being granted.
    let status = object::record::<ResizeStatus>(&own.metadata).and_then(Result::ok);
    let stands = status.is_none_or(|it| it.state != ResizeState::Refused);
    let mut wish =
        elastic::wish(&own.metadata).and_then(Result::ok).filter(|_| stands).unwrap_or_default();
    let NewSize { memory, compute } = wish.0.entry(name.to_owned()).or_default();
    (*memory, *compute) = (size.memory.or(*memory), size.compute.or(*compute));
    Ok(wish.to_string())
}
