//! Reads nodes and pods from CSV, in the columns of Alibaba's openb trace.

use std::collections::HashSet;

use aliquot_model::Inventory;

/// One card, in the thousandths that shares are given in.
pub const WHOLE: u32 = 1000;

pub const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_NODES: usize = 50_000;
const MAX_PODS: usize = 1_000_000;

/// Of millicores or MiB. It keeps every sum far from overflow.
const MAX_AMOUNT: u64 = 1 << 40;

/// Seconds since the epoch are within it, and milliseconds are not.
const MAX_SECONDS: u64 = 10_000_000_000;
const MAX_JOB_CARDS: u64 = 10_000;
/// With this column in both files, shares have two sides, and `gpu_milli` is their compute.
const CARD_MEMORY: &str = "gpu_memory_mib";
const MAX_CARD_MEMORY: u64 = 1 << 24;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub millicores: u64,
    pub memory_mib: u64,
    pub cards: u32,
    /// In MiB. Without it a card has `WHOLE`, and shares are thousandths.
    pub card_memory: Option<u32>,
    pub model: String,
}

impl Node {
    pub fn idle_card(&self) -> Amount {
        Amount { memory: self.card_memory.unwrap_or(WHOLE), compute: WHOLE }
    }
}

/// Of one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount {
    pub memory: u32,
    pub compute: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pod {
    pub name: String,
    pub millicores: u64,
    pub memory_mib: u64,
    pub cards: u32,
    /// Of each card, in the nodes' unit. `None` for all of it.
    pub card_memory: Option<u32>,
    /// The thousandths of each card's compute that it reserves.
    pub compute: u32,
    /// Empty for any.
    pub models: Vec<String>,
}

impl Pod {
    pub fn accepts(&self, node: &Node) -> bool {
        self.models.is_empty() || self.models.contains(&node.model)
    }

    pub fn amount_on(&self, node: &Node) -> Amount {
        Amount {
            memory: self.card_memory.unwrap_or(node.idle_card().memory),
            compute: self.compute,
        }
    }
}

pub struct Trace {
    pub nodes: Vec<Node>,
    pub pods: Vec<Pod>,
    mean_card: u64,
}

impl Trace {
    pub fn new(nodes: Vec<Node>, pods: Vec<Pod>) -> Self {
        let mut trace = Self { nodes, pods, mean_card: 1 };
        let cards = trace.nodes.iter().map(|node| u64::from(node.cards)).sum::<u64>();
        trace.mean_card = (trace.capacity() / cards.max(1)).max(1);
        trace
    }

    /// GPU is counted in memory.
    pub fn capacity(&self) -> u64 {
        self.nodes.iter().map(|it| u64::from(it.cards) * u64::from(it.idle_card().memory)).sum()
    }

    /// A whole card counts as the fleet's mean, so that no policy gains by giving it a large one.
    pub fn demand(&self, pod: &Pod) -> u64 {
        u64::from(pod.cards) * pod.card_memory.map_or(self.mean_card, u64::from)
    }

    pub fn mean_card(&self) -> f64 {
        self.mean_card as f64
    }
}

/// It waits until it fits. Its times are in seconds.
pub struct Job {
    pub id: String,
    pub submitted: u64,
    pub duration: u64,
    pub cards: u32,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line}: {cause}")]
pub struct Flaw {
    line: u64,
    cause: String,
}

struct Row<'a> {
    header: &'a csv::StringRecord,
    record: &'a csv::StringRecord,
}

impl Row<'_> {
    fn position(&self, column: &str) -> Option<usize> {
        self.header.iter().position(|name| name.eq_ignore_ascii_case(column))
    }

    fn text(&self, column: &str) -> &str {
        self.position(column).and_then(|at| self.record.get(at)).unwrap_or_default()
    }

    /// `None` if the file has no such column. An empty field is 0.
    fn card_memory(&self) -> Result<Option<u32>, String> {
        let read = |_| match self.text(CARD_MEMORY) {
            "" => Ok(0),
            _ => self.number(CARD_MEMORY, MAX_CARD_MEMORY),
        };
        self.position(CARD_MEMORY).map(read).transpose()
    }

    fn number<T: TryFrom<u64>>(&self, column: &str, most: u64) -> Result<T, String> {
        let text = self.text(column);
        // A data frame writes whole numbers so, once a column has had a gap.
        let number = text.strip_suffix(".0").unwrap_or(text).parse::<u64>().ok();
        let number = number.filter(|it| *it <= most).and_then(|it| it.try_into().ok());
        number.ok_or_else(|| format!("{column} is {text:?}; write a whole number from 0 to {most}"))
    }
}

/// The columns of a file of pods that say when they came or went. They are not read.
pub fn time_columns(bytes: &[u8]) -> Vec<String> {
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let header = csv::Reader::from_reader(text.trim_start().as_bytes())
        .headers()
        .cloned()
        .unwrap_or_default();
    let names = header.iter().map(|it| it.trim().to_lowercase());
    names.filter(|it| it.ends_with("_time") || it == "duration").collect()
}

/// The first of `columns` names each row.
fn rows<T>(
    bytes: &[u8],
    columns: &[&str],
    most: usize,
    read: impl Fn(&Row) -> Result<T, String>,
) -> Result<Vec<T>, Flaw> {
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let mut reader = csv::ReaderBuilder::new();
    let mut records = reader
        .trim(csv::Trim::All)
        .flexible(true)
        .has_headers(false)
        .from_reader(text.as_bytes())
        .into_records();
    let mut records =
        records.by_ref().flatten().filter(|record| record.iter().any(|field| !field.is_empty()));
    let flaw = |record: &csv::StringRecord, cause| Flaw {
        line: record.position().map_or(1, csv::Position::line),
        cause,
    };
    let header = records.next().unwrap_or_default();
    for (separator, name) in [(';', "semicolons"), ('\t', "tabs")] {
        if header.len() == 1 && header.as_slice().contains(separator) {
            return Err(flaw(
                &header,
                format!("the columns have {name} between them; save the file with commas"),
            ));
        }
    }
    for column in columns {
        let found = header.iter().filter(|name| name.eq_ignore_ascii_case(column)).count();
        if found != 1 {
            let all = columns.join(",");
            let cause = format!(
                "the header has {found} columns named {column}; it needs one each of {all}, with commas between"
            );
            return Err(flaw(&header, cause));
        }
    }
    let (mut rows, mut names) = (Vec::new(), HashSet::new());
    for record in records {
        let row = Row { header: &header, record: &record };
        let (column, name) = (columns[0], row.text(columns[0]));
        let read = match () {
            () if rows.len() == most => Err(format!("replay takes at most {most} of these rows")),
            () if record.iter().skip(header.len()).any(|it| !it.is_empty()) => {
                Err("the row has more fields than the header; put a field with a comma in quotes"
                    .to_owned())
            }
            () if name.is_empty() || !names.insert(name.to_owned()) => {
                Err(format!("{column} is {name:?}; give each row a name of its own"))
            }
            () if ["total", "sum"].iter().any(|it| name.eq_ignore_ascii_case(it)) => Err(format!(
                "{column} is {name:?}, as in a row of totals; delete the row, or rename it"
            )),
            () => read(&row),
        };
        rows.push(read.map_err(|cause| flaw(&record, cause))?);
    }
    Ok(rows)
}

pub fn nodes(bytes: &[u8]) -> Result<Vec<Node>, Flaw> {
    let nodes =
        rows(bytes, &["sn", "cpu_milli", "memory_mib", "gpu", "model"], MAX_NODES, |row| {
            let node = Node {
                name: row.text("sn").to_owned(),
                millicores: row.number("cpu_milli", MAX_AMOUNT)?,
                memory_mib: row.number("memory_mib", MAX_AMOUNT)?,
                cards: row.number("gpu", Inventory::MAX_DEVICES as u64)?,
                card_memory: row.card_memory()?,
                model: row.text("model").to_owned(),
            };
            if node.cards > 0 && node.card_memory == Some(0) {
                return Err(format!("{CARD_MEMORY} is 0 or empty; write the size of each GPU"));
            }
            Ok(node)
        })?;
    if nodes.iter().all(|node| node.cards == 0) {
        return Err(Flaw { line: 1, cause: "no node has a GPU; add a row with one".to_owned() });
    }
    Ok(nodes)
}

/// In the columns of Microsoft's ITP traces.
pub fn jobs(bytes: &[u8]) -> Result<Vec<Job>, Flaw> {
    rows(bytes, &["job_id", "submission_time", "duration", "num_gpu"], MAX_PODS, |row| {
        let job = Job {
            id: row.text("job_id").to_owned(),
            submitted: row.number("submission_time", MAX_SECONDS)?,
            duration: row.number("duration", MAX_SECONDS)?,
            cards: row.number("num_gpu", MAX_JOB_CARDS)?,
        };
        if job.cards == 0 {
            return Err("num_gpu is 0; write 1 or more, or delete the row".to_owned());
        }
        Ok(job)
    })
}

pub fn pods(bytes: &[u8], nodes: &[Node]) -> Result<Vec<Pod>, Flaw> {
    let has_sizes = nodes.iter().any(|node| node.card_memory.is_some());
    rows(bytes, &["name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"], MAX_PODS, |row| {
        let models = row.text("gpu_spec").split('|').map(str::trim).filter(|it| !it.is_empty());
        let (share, memory) = (row.number("gpu_milli", WHOLE.into())?, row.card_memory()?);
        let (card_memory, compute) = match memory {
            _ if memory.is_some() != has_sizes => {
                let lacking = if has_sizes { "this" } else { "the nodes'" };
                return Err(format!(
                    "{lacking} file lacks the column {CARD_MEMORY}; give it to both, or to neither"
                ));
            }
            Some(0) => (None, WHOLE),
            Some(memory) => (Some(memory), share),
            None if share == WHOLE => (None, WHOLE),
            None => (Some(share), 0),
        };
        let pod = Pod {
            name: row.text("name").to_owned(),
            millicores: row.number("cpu_milli", MAX_AMOUNT)?,
            memory_mib: row.number("memory_mib", MAX_AMOUNT)?,
            cards: row.number("num_gpu", Inventory::MAX_DEVICES as u64)?,
            card_memory,
            compute,
            models: models.map(String::from).collect(),
        };
        if pod.cards > 0 && pod.card_memory == Some(0) {
            return Err(format!(
                "gpu_milli is 0 for a pod with GPUs; write its share of each, up to {WHOLE}"
            ));
        }
        if pod.cards == 0 && (share > 0 || memory > Some(0)) {
            return Err(
                "num_gpu is 0 for a pod with a share; write 1, or set the share to 0".into()
            );
        }
        Ok(pod)
    })
}
