//! `aliquot usage`

use std::io;

use aliquot_cluster::elastic;
use aliquot_cluster::object::abridged;
use aliquot_inspect::usage::recommend::{self, Recommendation, Share};
use aliquot_inspect::usage::report::{self, By, Report, Row};
use aliquot_inspect::usage::{Gap, Period, Prometheus};
use anyhow::ensure;
use clap::{Args, ValueEnum};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::Access;
use crate::output::{self, Format, or_dash};

const GAPS_SHOWN: usize = 5;

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
enum Output {
    #[default]
    Table,
    Json,
    Yaml,
    Csv,
}

#[derive(Args)]
pub struct Arguments {
    /// The start: a time ago as in 7d, a date in UTC as in 2026-01-01, or an RFC 3339 time
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = moment)]
    since: Timestamp,
    /// The end, written in the same way [default: now]
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<Timestamp>,
    /// What a row is: namespace, product, workload or label:KEY, or several with commas between
    #[arg(long, value_name = "KEYS", value_delimiter = ',', default_value = "namespace")]
    by: Vec<By>,
    /// That of one GPU for one hour, as in A100=2.1. Give it once for each product
    #[arg(long, value_name = "PRODUCT=PRICE", value_parser = price)]
    price: Vec<(String, f64)>,
    /// Show the share that would have served each workload, and the GPUs that it would free
    #[arg(long, conflicts_with_all = ["by", "price"])]
    recommend: bool,
    /// A URL, or NAMESPACE/SERVICE:PORT [default: the cluster's Services are searched]
    #[arg(long, env = "ALIQUOT_PROMETHEUS", value_name = "ADDRESS")]
    prometheus: Option<String>,
    /// A bearer token for that URL
    #[arg(long, env = "ALIQUOT_PROMETHEUS_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    prometheus_token: Option<String>,
    #[arg(short, long, value_enum, default_value_t)]
    output: Output,
    #[command(flatten)]
    access: Access,
}

fn moment(text: &str) -> Result<Timestamp, String> {
    let ago = || Timestamp::now().checked_sub(elastic::duration(text).ok()?).ok();
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse().ok()?).ok();
    let found = text.parse().ok().or_else(in_utc).or_else(ago);
    let found = found.and_then(|it: Timestamp| Timestamp::from_second(it.as_second()).ok());
    found.ok_or_else(|| "write it as in 7d, 2026-01-01 or 2026-01-01T12:00:00Z".to_owned())
}

fn price(text: &str) -> Result<(String, f64), &'static str> {
    let (product, price) =
        text.rsplit_once('=').filter(|it| !it.0.trim().is_empty()).unwrap_or_default();
    let price = price.trim().parse().ok().filter(|it: &f64| (0.0..1e9).contains(it));
    Ok((
        product.trim().to_owned(),
        price.ok_or("write it as in A100=2.1, with a point and no currency")?,
    ))
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments {
        since,
        until,
        by,
        price,
        recommend,
        prometheus,
        prometheus_token,
        output,
        access,
    } = arguments;
    let now = Timestamp::from_second(Timestamp::now().as_second())?;
    let (period, namespace) =
        (Period { since, until: until.map_or(now, |it| it.min(now)) }, access.namespace.as_deref());
    ensure!(period.seconds() > 0, "--since must be before --until, and in the past");
    let prometheus = match prometheus {
        Some(url) if url.contains("://") => Prometheus::at_url(&url, prometheus_token)?,
        Some(service) => Prometheus::at_service(access.connect().await?, &service)?,
        None => {
            let found = Prometheus::find(access.connect().await?, period).await?;
            output::remark(&format!("asking {}", found.address));
            found
        }
    };
    if recommend {
        let all = recommend::make(&prometheus, period, namespace).await?;
        let header = [
            "namespace",
            "workload",
            "container",
            "product",
            "memory booked",
            "memory peak",
            "memory recommended",
            "cores booked",
            "cores p95",
            "cores recommended",
            "GPUs freed",
        ];
        let end = format!(
            "These shares, in MiB and percent, would have freed {:.2} GPUs on average.",
            all.freed_gpus
        );
        show(
            output,
            &all,
            (header.map(String::from).to_vec(), 4),
            all.recommendations.iter().map(recommendation),
            end,
        )?;
        return tell_of(&all.gaps, period);
    }
    let all = report::make(&prometheus, (period, namespace), &by, &price).await?;
    let figures = ["GPU-hours booked", "GPU-hours used", "cost"]
        .into_iter()
        .take(if price.is_empty() { 2 } else { 3 });
    let header: Vec<_> = all.by.iter().cloned().chain(figures.map(String::from)).collect();
    let (digits, width) = (if output == Output::Csv { 4 } else { 2 }, header.len());
    let rows = all.rows.iter().map(|it| row(it, digits).take(width).collect());
    show(output, &all, (header, by.len()), rows, total(&all))?;
    all.notes.iter().for_each(|it| output::remark(it));
    tell_of(&all.gaps, period)
}

fn row(it: &Row, digits: usize) -> impl Iterator<Item = String> {
    let figures = [Some(it.booked_gpu_hours), it.used_gpu_hours, it.cost];
    it.keys
        .iter()
        .cloned()
        .chain(figures.map(|it| it.map(|it| format!("{it:.digits$}")).unwrap_or_default()))
}

fn total(Report { since, until, total, .. }: &Report) -> String {
    let used = total.used_gpu_hours.map(|it| format!(" and {it:.2} used")).unwrap_or_default();
    let cost = total.cost.map(|it| format!(", at a cost of {it:.2}")).unwrap_or_default();
    format!(
        "From {since} to {until}, {:.2} GPU-hours were booked{used}{cost}.",
        total.booked_gpu_hours
    )
}

fn recommendation(it: &Recommendation) -> Vec<String> {
    let shares = [it.booked, it.used, it.recommended];
    let compute = |it: Share| it.compute.map(|it| it.to_string()).unwrap_or_default();
    let names =
        [&it.namespace, &it.workload, &it.container, &it.product].map(String::clone).into_iter();
    names
        .chain(shares.map(|it| it.memory.to_string()))
        .chain(shares.map(compute))
        .chain([format!("{:.2}", it.freed_gpus)])
        .collect()
}

/// The first `texts` columns hold users' text.
fn show(
    output: Output,
    value: &impl Serialize,
    (header, texts): (Vec<String>, usize),
    rows: impl Iterator<Item = Vec<String>>,
    end: String,
) -> anyhow::Result<()> {
    let format = match output {
        Output::Table => Format::Table,
        Output::Json => Format::Json,
        Output::Yaml => Format::Yaml,
        Output::Csv => {
            let mut writer = csv::Writer::from_writer(Vec::new());
            writer
                .write_record(header.iter().map(|it| it.to_lowercase().replace([' ', '-'], "_")))?;
            for mut row in rows {
                row[..texts].iter_mut().for_each(|it| *it = aliquot_replay::inert(it));
                writer.write_record(row)?;
            }
            return Ok(io::Write::write_all(&mut io::stdout(), &writer.into_inner()?)?);
        }
    };
    format.show(value, || {
        let rows = rows.map(|row| {
            row.into_iter().map(|it| or_dash(Some(it).filter(|it| !it.is_empty()))).collect()
        });
        output::table(header.iter().map(|it| it.to_uppercase()), rows)?;
        output::lines([String::new(), end])
    })
}

fn tell_of(gaps: &[Gap], period: Period) -> anyhow::Result<()> {
    for Gap { from, to, nodes } in gaps.iter().take(GAPS_SHOWN) {
        let whose = if nodes.is_empty() { "any node".to_owned() } else { abridged(nodes, 3) };
        output::remark(&format!(
            "Prometheus has nothing of {whose} from {from} to {to}, so pods of that time may be missing"
        ));
    }
    if gaps.len() > GAPS_SHOWN {
        output::remark(&format!(
            "there are {} more gaps, which -o json lists",
            gaps.len() - GAPS_SHOWN
        ));
    }
    let is_all = |it: &Gap| it.nodes.is_empty() && (it.from, it.to) == (period.since, period.until);
    ensure!(
        !gaps.iter().any(is_all),
        "it has no metrics of Aliquot's for that time; check that it scrapes the agents"
    );
    Ok(())
}
