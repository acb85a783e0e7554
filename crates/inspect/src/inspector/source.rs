//! Where a command gets its answers: from the inspector, or failing that by listing the cluster itself.

use std::time::Duration;

use aliquot_cluster::names::TOKEN_HEADER;
use anyhow::{Context, anyhow, bail};
use axum::http::Request;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::protocol::{Call, HOME, PASS_SECONDS, Question, SIGNPOST, account, audience};
use crate::fleet::{Fleet, Query};
use crate::live::client::plain;
use crate::live::{Explained, Mirror, Observer};

/// Where the API server cannot reach pods, its proxy is silent.
const PROBE_PATIENCE: Duration = Duration::from_secs(3);
const ANSWER_PATIENCE: Duration = Duration::from_secs(60);

pub enum Source {
    Inspector(Remote),
    Own(Box<Observer>),
}

pub struct Remote {
    client: Client,
    /// The chart's.
    namespace: String,
    release: String,
    tenant: Option<String>,
}

impl Source {
    /// `namespace` is the one to settle for, if the user may not see all.
    pub async fn open(client: Client, namespace: &str) -> anyhow::Result<Self> {
        let why_not = match Remote::find(&client, namespace).await {
            Ok(Some(remote)) => return Ok(Self::Inspector(remote)),
            Ok(None) => None,
            Err(cause) => Some(cause),
        };
        let mirror = Mirror::start(client).await.map_err(|own| why_not.unwrap_or(own))?;
        let rules = Mirror::rules(&mirror.snapshot())?;
        Ok(Self::Own(Observer::new(mirror, rules).into()))
    }

    /// The one namespace that the user may see, if it may not see all.
    pub fn tenant(&self) -> Option<&str> {
        match self {
            Self::Inspector(remote) => remote.tenant.as_deref(),
            Self::Own(_) => None,
        }
    }

    pub async fn fleet(&self, query: &Query) -> anyhow::Result<Fleet> {
        match self {
            Self::Inspector(remote) => remote.ask(Question::Fleet(query.clone())).await,
            Self::Own(observer) => observer.fleet(query, None).await,
        }
    }

    pub async fn explain(&self, namespace: &str, name: &str) -> anyhow::Result<Explained> {
        match self {
            Self::Inspector(remote) => {
                remote
                    .ask(Question::Explain { namespace: namespace.into(), name: name.into() })
                    .await
            }
            Self::Own(observer) => observer.explain(namespace, name, None).await,
        }
    }
}

impl Remote {
    /// `None` if the cluster shows no inspector.
    async fn find(client: &Client, own: &str) -> anyhow::Result<Option<Self>> {
        let signpost = Api::<ClusterRole>::all(client.clone()).get_metadata(SIGNPOST).await.ok();
        let home = signpost.as_ref().and_then(|it| it.annotations().get(HOME)?.split_once('/'));
        let Some((namespace, release)) = home else { return Ok(None) };
        let (namespace, release) = (namespace.to_owned(), release.to_owned());
        let mut remote = Self { client: client.clone(), namespace, release, tenant: None };
        if remote.pass().await.is_err() {
            remote.tenant = Some(own.to_owned());
            remote.pass().await?;
        }
        let probe = remote.get("readyz", "", PROBE_PATIENCE).await;
        probe.map_err(|it| anyhow!("Aliquot's inspector cannot be reached: {it}; ask an operator to run `aliquot doctor`"))?;
        Ok(Some(remote))
    }

    async fn pass(&self) -> anyhow::Result<String> {
        let (audiences, expiration_seconds) =
            (vec![audience(self.tenant.as_deref())], Some(PASS_SECONDS));
        let spec = TokenRequestSpec { audiences, expiration_seconds, ..Default::default() };
        let (request, name) = (TokenRequest { spec, ..Default::default() }, account(&self.release));
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), &self.namespace);
        match (
            accounts.create_token_request(&name, &PostParams::default(), &request).await,
            &self.tenant,
        ) {
            (Ok(made), _) => Ok(made.status.context("the API server gave no token")?.token),
            (Err(kube::Error::Api(status)), Some(namespace))
                if status.message.contains("denied request") =>
            {
                bail!(
                    "you may not list the pods of the namespace {namespace}; name your own with -n"
                )
            }
            (Err(error), _) => bail!(plain(&error)),
        }
    }

    async fn get(&self, route: &str, pass: &str, patience: Duration) -> anyhow::Result<String> {
        let Self { namespace, release, client, .. } = self;
        let path = format!(
            "/api/v1/namespaces/{namespace}/services/https:{release}-inspector:443/proxy/{route}"
        );
        let request = Request::get(path).header(TOKEN_HEADER, pass).body(Vec::new())?;
        let reply = timeout(patience, client.request_text(request))
            .await
            .context("no answer came in time")?;
        reply.map_err(|error| anyhow!(plain(&error)))
    }

    async fn ask<T: DeserializeOwned>(&self, question: Question) -> anyhow::Result<T> {
        let call = serde_json::to_string(&Call { tenant: self.tenant.clone(), question })?;
        let route = format!(
            "answer?q={}",
            String::from_iter(form_urlencoded::byte_serialize(call.as_bytes()))
        );
        let text = self
            .get(&route, &self.pass().await?, ANSWER_PATIENCE)
            .await
            .context("asking Aliquot's inspector")?;
        let answer: Result<T, String> = serde_json::from_str(&text)
            .context("the inspector's answer is not understood; use the aliquot command of the chart's release")?;
        answer.map_err(|cause| anyhow!(cause))
    }
}
