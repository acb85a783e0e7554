//! Finds a Prometheus that has Aliquot's metrics, and asks it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use axum::http::Request;
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use kube::api::ListParams;
use kube::{Api, Client, Config, ResourceExt};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::timeout;

use crate::live::client::{CONNECT_PATIENCE, plain};

/// Every card has it, whether it has pods or not.
pub const ANY_CARD: &str = "aliquot_card_memory_bytes";

/// What the Services of Prometheus, and of those that speak its API, have in their names.
const NAMES: [&str; 3] = ["prometheus", "thanos-query", "vmsingle"];
const PORTS: [i32; 5] = [9090, 10902, 8429, 8428, 80];
const PROBE_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Period {
    pub since: Timestamp,
    pub until: Timestamp,
}

impl Period {
    pub fn seconds(self) -> i64 {
        self.until.as_second() - self.since.as_second()
    }
}

/// The values of the labels that were asked for, in that order, and the figure.
pub type Rows = BTreeMap<Vec<String>, f64>;

#[derive(Deserialize)]
pub struct Series {
    pub metric: BTreeMap<String, String>,
    value: Option<(f64, String)>,
    #[serde(default)]
    pub values: Vec<(f64, String)>,
}

pub struct Prometheus {
    client: Client,
    /// What comes before `/api/v1`.
    root: String,
    /// As `--prometheus` takes it.
    pub address: String,
}

#[derive(Clone, Copy)]
pub(super) enum Statistic {
    Lowest,
    Highest,
    Quantile(f64),
}

impl Prometheus {
    pub fn at_url(url: &str, token: Option<String>) -> anyhow::Result<Self> {
        let mut config = Config::new(
            url.trim_end_matches('/').parse().with_context(|| format!("{url:?} is no URL"))?,
        );
        (config.auth_info.token, config.connect_timeout) =
            (token.map(Into::into), Some(CONNECT_PATIENCE));
        config.default_retry = false;
        // Without TLS it needs no roots, and the host may have none.
        config.root_cert = url.starts_with("http:").then(Vec::new);
        Ok(Self { client: Client::try_from(config)?, root: String::new(), address: url.to_owned() })
    }

    /// `service` is `NAMESPACE/NAME:PORT`, and is reached through the API server.
    pub fn at_service(client: Client, service: &str) -> anyhow::Result<Self> {
        let (namespace, name) = service
            .split_once('/')
            .context("write --prometheus as http://HOST:PORT or as NAMESPACE/SERVICE:PORT")?;
        Ok(Self {
            client,
            root: format!("/api/v1/namespaces/{namespace}/services/{name}/proxy"),
            address: service.to_owned(),
        })
    }

    pub async fn find(client: Client, period: Period) -> anyhow::Result<Self> {
        let services = Api::<Service>::all(client.clone()).list(&ListParams::default()).await;
        let services = services.map_err(|it| {
            anyhow!("looking for Prometheus: {}; name it with --prometheus", plain(&it))
        })?;
        let address = |it: &Service| {
            let ports = it
                .spec
                .as_ref()?
                .ports
                .as_ref()
                .filter(|_| NAMES.iter().any(|name| it.name_any().contains(name)))?;
            let rank = PORTS.iter().position(|number| ports.iter().any(|it| it.port == *number))?;
            Some((rank, format!("{}/{}:{}", it.namespace()?, it.name_any(), PORTS[rank])))
        };
        let mut tried = Vec::new();
        for (_, address) in services.iter().filter_map(address).sorted() {
            let it = Self::at_service(client.clone(), &address)?;
            match timeout(PROBE_PATIENCE, it.over(period, Statistic::Highest, ANY_CARD, &[])).await
            {
                Ok(Ok(rows)) if !rows.is_empty() => return Ok(it),
                Ok(Ok(_)) => {
                    tried.push(format!("{address} has no metrics of Aliquot's for that time"))
                }
                Ok(Err(error)) => tried.push(format!("{error:#}")),
                // It is busy with the question, so it has much to say.
                Err(_) => return Ok(it),
            }
        }
        tried.push("name one with --prometheus".to_owned());
        bail!(
            "no Service of the cluster is a Prometheus that scrapes Aliquot: {}",
            tried.join("; ")
        )
    }

    pub(super) async fn get(
        &self,
        verb: &str,
        parameters: &[(&str, String)],
    ) -> anyhow::Result<Vec<Series>> {
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        let ask = async {
            let request =
                Request::get(format!("{}/api/v1/{verb}?{query}", self.root)).body(Vec::new())?;
            let text =
                self.client.request_text(request).await.map_err(|error| anyhow!(plain(&error)))?;
            let mut reply: Value = serde_json::from_str(&text).context("that is no Prometheus")?;
            let result = reply.pointer_mut("/data/result").map(Value::take).unwrap_or_default();
            serde_json::from_value(result).context("that is no Prometheus")
        };
        ask.await.with_context(|| format!("asking {}", self.address))
    }

    /// Series that differ only in what Prometheus adds, such as the address of an agent that was
    /// replaced, are one.
    pub(super) async fn over(
        &self,
        period: Period,
        statistic: Statistic,
        series: &str,
        labels: &[&str],
    ) -> anyhow::Result<Rows> {
        let (by, range) = (labels.join(","), format!("{series}[{}s]", period.seconds()));
        let query = match statistic {
            Statistic::Lowest => format!("min by ({by}) (min_over_time({range}))"),
            Statistic::Highest => format!("max by ({by}) (max_over_time({range}))"),
            Statistic::Quantile(it) => format!("max by ({by}) (quantile_over_time({it}, {range}))"),
        };
        let all = self
            .get("query", &[("query", query), ("time", period.until.as_second().to_string())])
            .await?;
        let row = |mut it: Series| {
            let key =
                labels.iter().map(|label| it.metric.remove(*label).unwrap_or_default()).collect();
            Some((key, it.value?.1.parse().ok().filter(|it: &f64| it.is_finite())?))
        };
        Ok(all.into_iter().filter_map(row).collect())
    }
}
