//! A node, cut down to what the policy weighs.

use aliquot_model::{Card, Compute, Device, Host, Mib, Mode, NodeAccount};

use super::mix::Demand;
use super::offer::Offer;

/// Cards that the same pods can use, and get as much of. Each kind is known by one of its cards.
#[derive(Clone, Debug)]
pub(super) struct Kind(pub Device);

impl Kind {
    /// Whether the policy weighs the card. Instances and partitions by name go by best fit.
    pub fn covers(device: &Device) -> bool {
        let is_offered = matches!(device.mode, Mode::Shared | Mode::Whole | Mode::Auto | Mode::Dra);
        is_offered && !device.is_instance() && device.offered_profile().is_none()
    }

    pub fn has(&self, device: &Device) -> bool {
        let traits = |it: &Device| (it.vendor, it.memory, it.bookable(), it.mode);
        traits(&self.0) == traits(device) && self.0.product == device.product
    }

    /// What `demand` takes of each card, if this kind will do.
    pub fn take(&self, demand: &Demand) -> Option<(Mib, Compute)> {
        let (card, memory) = (&self.0, demand.memory.of(self.0.memory));
        let will_do = card.vendor == demand.vendor
            && memory <= card.memory
            && (card.mode != Mode::Whole || demand.compute >= Compute::WHOLE)
            && (card.mode != Mode::Dra || demand.by_claim)
            && !demand.products.iter().any(|list| list.rules_out(card));
        will_do.then_some((memory, demand.compute))
    }
}

/// A card that can take another pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Seat {
    pub kind: usize,
    pub memory: Mib,
    pub compute: Compute,
    pub is_idle: bool,
    pub offer: Offer,
}

impl Seat {
    pub fn of(card @ Card { device, load, .. }: &Card, kinds: &[Kind]) -> Option<Self> {
        let (_, compute) = card.room().filter(|_| Kind::covers(device))?;
        // Under overcommit, several shares can take more than the largest one.
        let taken = load.memory.saturating_add(device.taken_by_others());
        let memory = device.bookable().saturating_sub(taken);
        let kind = kinds.iter().position(|kind| kind.has(device))?;
        Some(Self { kind, memory, compute, is_idle: taken.is_zero(), offer: Offer::default() })
    }

    /// What is left after a share, with no offer yet.
    pub fn after(self, (memory, compute): (Mib, Compute)) -> Option<Self> {
        let fits = memory <= self.memory
            && compute <= self.compute
            && (self.is_idle || compute < Compute::WHOLE);
        let (memory, compute) =
            (self.memory.saturating_sub(memory), self.compute.saturating_sub(compute));
        fits.then_some(Self { memory, compute, is_idle: false, ..self })
    }
}

/// A node's open cards of one kind.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stock {
    pub kind: usize,
    /// Their part of the node's open cards, and so of its free CPU and memory.
    pub part: f32,
    /// The most CPU that the pods with no GPU are expected to leave on the node.
    pub most_cpu: f32,
    pub offer: Offer,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    pub host: Host,
    pub allocatable_cpu: f32,
    pub non_gpu_cpu: f32,
    /// Open or not.
    pub cards: f32,
    /// The part of their memory that is free, and whether no pod has any.
    pub emptiness: f32,
    pub is_free: bool,
    /// The most that any one card has free.
    pub most: (Mib, Compute),
    pub worth: f32,
    /// The mean of its open cards', for scarcity.
    pub price: f32,
    /// Whether it has open cards, and all are idle.
    pub is_unused: bool,
    /// From 0 towards 1, for its best-linked pair of open cards.
    pub linkage: f32,
    /// Equal ones are side by side.
    pub seats: Vec<Seat>,
    pub stocks: Vec<Stock>,
}

impl Node {
    /// With no offers or worth yet.
    pub fn of(account: &NodeAccount, kinds: &[Kind]) -> Self {
        let cards = account.cards().iter().enumerate().filter(|_| account.unaccounted().is_none());
        let (open, mut seats): (Vec<_>, Vec<_>) =
            cards.filter_map(|(at, it)| Some((at, Seat::of(it, kinds)?))).unzip();
        seats.sort_unstable_by_key(|seat| (seat.kind, seat.memory, seat.compute));
        let stock = |same: &[Seat]| {
            let part = same.len() as f32 / seats.len() as f32;
            Stock { kind: same[0].kind, part, most_cpu: f32::MAX, offer: Offer::default() }
        };
        let pairs = open
            .iter()
            .enumerate()
            .flat_map(|(at, one)| open[..at].iter().map(|other| [*one, *other]));
        let link = pairs.map(|pair| account.topology().within(&pair)).max().unwrap_or(0) as f32;
        let most =
            |most: (Mib, Compute), it: &Seat| (most.0.max(it.memory), most.1.max(it.compute));
        let cards = account.cards().len() as f32;
        let free = |it: &Card| it.free_memory(it.load).0 as f32 / it.device.memory.0.max(1) as f32;
        Self {
            host: account.free_host(),
            allocatable_cpu: account.allocatable.unwrap_or(Host::AMPLE).millicores as f32,
            non_gpu_cpu: account.non_gpu_pods.millicores as f32,
            cards,
            emptiness: account.cards().iter().map(free).sum::<f32>() / cards.max(1.0),
            is_free: account.cards().iter().all(|it| it.load.is_idle()),
            most: seats.iter().fold(Default::default(), most),
            worth: 0.0,
            price: 1.0,
            is_unused: !seats.is_empty() && seats.iter().all(|seat| seat.is_idle),
            linkage: link / (link + 100.0),
            stocks: seats.chunk_by(|one, other| one.kind == other.kind).map(stock).collect(),
            seats,
        }
    }
}
