//! GPU-hours and their cost, by whatever the pods are grouped by.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::gaps::{self, Gap};
use super::prometheus::{Period, Prometheus, Rows, Statistic};

/// What tells one count from all others.
const IDENTITY: [&str; 6] = ["namespace", "pod", "since", "node", "workload", "product"];
/// The part of it that a pod's labels have too.
const POD_SERIES: &[&str] = IDENTITY.split_at(4).0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum By {
    Namespace,
    Product,
    Workload,
    Label(String),
}

impl FromStr for By {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match (text.trim(), text.trim().strip_prefix("label:")) {
            ("namespace", _) => Self::Namespace,
            ("product", _) => Self::Product,
            ("workload", _) => Self::Workload,
            (_, Some(key)) if !key.is_empty() => Self::Label(key.to_owned()),
            _ => return Err("write namespace, product, workload or label:KEY"),
        })
    }
}

impl fmt::Display for By {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Namespace => f.write_str("namespace"),
            Self::Product => f.write_str("product"),
            Self::Workload => f.write_str("workload"),
            Self::Label(key) => write!(f, "label:{key}"),
        }
    }
}

/// What one pod has had of one product in the period, in GPU-seconds.
pub(super) struct Count {
    /// The values of `POD_SERIES`.
    series: Vec<String>,
    pub namespace: String,
    pub pod: String,
    pub workload: String,
    pub product: String,
    pub booked: f64,
    pub used: Option<f64>,
}

/// Its JSON is a contract with users' programs.
#[derive(Debug, Serialize)]
pub struct Report {
    pub since: Timestamp,
    pub until: Timestamp,
    pub by: Vec<String>,
    /// The largest first.
    pub rows: Vec<Row>,
    pub total: Row,
    pub gaps: Vec<Gap>,
    #[serde(skip)]
    pub notes: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    /// One for each of `by`. That of a label which a pod lacks is empty.
    pub keys: Vec<String>,
    pub booked_gpu_hours: f64,
    /// `None` if no driver has said.
    pub used_gpu_hours: Option<f64>,
    /// Of what is booked. `None` unless each of its products has a price.
    pub cost: Option<f64>,
}

/// A count that began within the period is all of it.
async fn growth(prometheus: &Prometheus, period: Period, series: &str) -> anyhow::Result<Rows> {
    let ask = |statistic| prometheus.over(period, statistic, series, &IDENTITY);
    let (mut highest, lowest) = tokio::try_join!(ask(Statistic::Highest), ask(Statistic::Lowest))?;
    for (identity, seconds) in &mut highest {
        let [_, _, since, ..] = &identity[..] else { continue };
        let is_older = since.parse().is_ok_and(|since: i64| since < period.since.as_second());
        *seconds -= lowest.get(identity).filter(|_| is_older).unwrap_or(&0.0);
    }
    Ok(highest)
}

/// A selector's part for one namespace or all.
pub(super) fn within(namespace: Option<&str>) -> String {
    namespace
        .map_or("namespace!=\"\"".to_owned(), |it| format!("namespace={}", serde_json::json!(it)))
}

pub(super) async fn counts(
    prometheus: &Prometheus,
    period: Period,
    namespace: Option<&str>,
) -> anyhow::Result<Vec<Count>> {
    let [booked, used] = ["booked", "used"]
        .map(|it| format!("aliquot_pod_{it}_gpu_seconds_total{{{}}}", within(namespace)));
    let (booked, used) =
        tokio::try_join!(growth(prometheus, period, &booked), growth(prometheus, period, &used))?;
    let count = |(identity, booked): (Vec<String>, f64)| {
        let (used, series) = (used.get(&identity).copied(), identity[..POD_SERIES.len()].to_vec());
        let [namespace, pod, _, _, workload, product] = identity.try_into().ok()?;
        Some(Count { series, namespace, pod, workload, product, booked, used })
    };
    Ok(booked.into_iter().filter_map(count).filter(|it| it.booked > 0.0).collect())
}

/// Of the names that are whole words of the product's, the longest counts.
fn price<'a>(prices: &'a [(String, f64)], product: &str) -> Option<&'a (String, f64)> {
    let words = |text: &str| {
        format!(
            " {} ",
            text.to_lowercase().split([' ', '-', '_']).filter(|it| !it.is_empty()).join(" ")
        )
    };
    prices
        .iter()
        .filter(|(name, _)| words(product).contains(&words(name)))
        .max_by_key(|(name, _)| name.len())
}

fn add_up(keys: Vec<String>, counts: &[&Count], prices: &[(String, f64)]) -> Row {
    let hours = |seconds: f64| (seconds / 3600.0 * 1e4).round() / 1e4 + 0.0;
    let cost = |it: &&Count| Some(it.booked * price(prices, &it.product)?.1);
    Row {
        keys,
        booked_gpu_hours: hours(counts.iter().map(|it| it.booked).sum()),
        used_gpu_hours: counts.iter().filter_map(|it| it.used).sum1().map(hours),
        cost: counts
            .iter()
            .map(cost)
            .sum::<Option<f64>>()
            .filter(|_| !prices.is_empty())
            .map(hours),
    }
}

/// `prices` are of one GPU-hour, by product.
pub async fn make(
    prometheus: &Prometheus,
    (period, namespace): (Period, Option<&str>),
    by: &[By],
    prices: &[(String, f64)],
) -> anyhow::Result<Report> {
    let (counts, gaps) =
        tokio::try_join!(counts(prometheus, period, namespace), gaps::find(prometheus, period))?;
    let (mut labels, mut notes) = (BTreeMap::new(), Vec::new());
    for key in by.iter().filter_map(|it| if let By::Label(key) = it { Some(key) } else { None }) {
        let series =
            format!("aliquot_pod_label{{key={},{}}}", serde_json::json!(key), within(namespace));
        let found = prometheus
            .over(period, Statistic::Highest, &series, &[POD_SERIES, &["value"]].concat())
            .await?;
        notes.extend(found.is_empty().then(|| format!("no GPU pod has had the label {key}")));
        for mut pod in found.into_keys() {
            let value = pod.pop().unwrap_or_default();
            labels.insert((key, pod), value);
        }
    }
    let keys = |Count { series, namespace, workload, product, .. }: &&Count| {
        let key = |by: &By| match by {
            By::Namespace => namespace.clone(),
            By::Product => product.clone(),
            By::Workload => format!("{namespace}/{workload}"),
            By::Label(key) => labels.get(&(key, series.clone())).cloned().unwrap_or_default(),
        };
        by.iter().map(key).collect_vec()
    };
    let groups = counts.iter().into_group_map_by(keys);
    let mut rows =
        groups.into_iter().map(|(keys, counts)| add_up(keys, &counts, prices)).collect_vec();
    rows.sort_by(|one, other| {
        other.booked_gpu_hours.total_cmp(&one.booked_gpu_hours).then(one.keys.cmp(&other.keys))
    });
    let products: BTreeSet<_> = counts.iter().map(|it| &it.product).collect();
    let unpriced = products.iter().filter(|it| !prices.is_empty() && price(prices, it).is_none());
    notes
        .extend(unpriced.map(|it| {
            format!("{it} has no price, so its rows have no cost; add --price '{it}=…'")
        }));
    let total = add_up(Vec::new(), &counts.iter().collect_vec(), prices);
    Ok(Report {
        since: period.since,
        until: period.until,
        by: by.iter().map(By::to_string).collect(),
        rows,
        total,
        gaps,
        notes,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_price_is_for_whole_words_and_the_closest_name_wins() {
        let prices = [("a10", 1.0), ("A100", 2.0), ("A100 SXM4 80GB", 3.0)]
            .map(|(name, it)| (name.to_owned(), it));
        let products =
            ["NVIDIA A10", "NVIDIA A100-PCIE-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA A10G"];
        assert_eq!(
            products.map(|it| super::price(&prices, it).map(|it| it.1)),
            [Some(1.0), Some(2.0), Some(3.0), None]
        );
    }
}
