use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use aliquot_devices::scan::Gpu;
use aliquot_devices::{HostRoot, MigChange};
use aliquot_model::fixtures::{a100_slicing, mig, seeded};
use aliquot_model::hardware::cuts::Cut;
use aliquot_model::hardware::mig::MigState;
use aliquot_model::{Device, DeviceId, Mode, Part, Place, Problem, Settings, Uid};
use proptest::prelude::*;

use super::cutter::Cutter;
use super::demand::Demand;
use super::outcome::Outcome;
use crate::fixtures::gpu;

/// One card, with a driver that checks each call.
struct Node {
    root: tempfile::TempDir,
    settings: Settings,
    mig: MigState,
    serial: u32,
    has_monitor: bool,
    /// The agent dies after so many more halves of calls.
    life: Option<usize>,
}

impl Node {
    fn new(mode: &str) -> Self {
        let settings =
            serde_json::from_value(serde_json::json!({"cards": [{"mode": mode}]})).unwrap();
        let mig = MigState { slicing: a100_slicing(), ..MigState::default() };
        Self {
            root: tempfile::tempdir().unwrap(),
            settings,
            mig,
            serial: 0,
            has_monitor: false,
            life: None,
        }
    }

    fn gpus(&self) -> Vec<Gpu> {
        let card = Gpu { mig: Some(Ok(self.mig.clone())), ..gpu("a", 0) };
        let instance = |(place, id): &(Place, Option<DeviceId>)| {
            let mut instance = gpu(&id.as_ref()?.0, 0);
            instance.device.part =
                Part::Instance { card: DeviceId("a".into()), profile: place.profile };
            Some(instance)
        };
        [card].into_iter().chain(self.mig.instances.iter().filter_map(instance)).collect()
    }

    fn may_die(&mut self) {
        self.life =
            self.life.map(|it| it.checked_sub(1).unwrap_or_else(|| resume_unwind(Box::new(Death))));
    }

    fn call(&mut self, change: MigChange) -> Result<(), Problem> {
        self.may_die();
        let places: Vec<_> = self.mig.instances.iter().map(|it| it.0).collect();
        let position = |place| places.iter().position(|it| *it == place).unwrap();
        match change {
            MigChange::Mode(is_on) => {
                assert!(places.is_empty() && !self.mig.needs_reset);
                self.mig.is_on = is_on;
            }
            MigChange::Cut(place) => {
                assert!(self.mig.is_on && self.mig.slicing.admits(place, &places));
                self.mig.instances.push((place, None));
            }
            MigChange::Complete(place) => {
                self.serial += 1;
                self.mig.instances[position(place)]
                    .1
                    .get_or_insert(DeviceId(format!("MIG-{}", self.serial)));
            }
            MigChange::Destroy(place) => {
                self.mig.instances[position(place)].1 = None;
                self.may_die();
                if self.has_monitor {
                    return Err(Problem::without_remedy("in use"));
                }
                self.mig.instances.remove(position(place));
            }
        }
        self.may_die();
        Ok(())
    }

    /// One look by an agent that has just started: the devices that it offers, and its pods'.
    fn look(&mut self, demand: &Demand) -> Option<(Vec<Device>, Outcome)> {
        let (mut cutter, settings) =
            (Cutter::new(&HostRoot::new(self.root.path())), self.settings.clone());
        let act = || cutter.act(&self.gpus(), (&settings, demand), |_, change| self.call(change));
        if let Err(cause) = catch_unwind(AssertUnwindSafe(act)) {
            return if cause.is::<Death>() { None } else { resume_unwind(cause) };
        }
        let (mut gpus, assigned) =
            (self.gpus(), demand.wanted.iter().map(|it| (it.card.clone(), it.place)));
        let (outcome, _) = cutter.offer(&mut gpus, &settings, &Vec::from_iter(assigned));
        Some((gpus.into_iter().map(|it| it.device).collect(), outcome))
    }

    fn reboot(&mut self) {
        let file = self.root.path().join("proc/sys/kernel/random/boot_id");
        self.serial += 1;
        aliquot_devices::files::replace(&file, self.serial.to_string().as_bytes()).unwrap();
        (self.mig.is_on, self.mig.instances) = (false, Vec::new());
    }

    fn cut_by_hand(&mut self, place: Place) {
        self.mig.is_on = true;
        self.mig.instances.push((place, Some(DeviceId("MIG-by-hand".into()))));
    }
}

struct Death;

fn cut(pod: &str, name: &str, start: u8) -> Cut {
    let place = a100_slicing().profile(mig(name)).unwrap().at(start);
    Cut { card: DeviceId("a".into()), place, pod: Uid(pod.into()) }
}

fn demand(wanted: &[&Cut], ended: &[&Cut]) -> Demand {
    let (wanted, ended) = (
        wanted.iter().copied().cloned().collect(),
        ended.iter().map(|it| it.pod.clone()).collect(),
    );
    Demand { wanted, ended, ..Demand::default() }
}

fn id_of(outcome: &Outcome, Cut { card, place, pod }: &Cut) -> Option<DeviceId> {
    Some(outcome.instance(pod, card, *place)?.device.id.clone())
}

fn taken(card: &Device) -> &[Place] {
    &card.slicing.as_ref().unwrap().taken
}

#[test]
fn the_next_tenant_waits_for_the_last_ones_containers_and_gets_a_new_instance() {
    let (mut node, oak, elm) =
        (Node::new("mig"), cut("oak", "3g.20gb", 4), cut("elm", "3g.20gb", 4));
    let (devices, first) = node.look(&demand(&[&oak], &[])).unwrap();
    assert!(devices.len() == 1 && taken(&devices[0]).is_empty() && id_of(&first, &oak).is_some());
    let (_, beside_it) = node.look(&demand(&[&elm], &[])).unwrap();
    assert_eq!((id_of(&beside_it, &oak), id_of(&beside_it, &elm)), (id_of(&first, &oak), None));
    let (_, next) = node.look(&demand(&[&elm], &[&oak])).unwrap();
    assert!(id_of(&next, &elm).is_some_and(|it| Some(it) != id_of(&first, &oak)));
}

#[test]
fn slices_that_a_monitor_holds_are_offered_to_nobody_until_it_lets_go() {
    let (mut node, oak) = (Node::new("auto"), cut("oak", "2g.10gb", 2));
    node.look(&demand(&[&oak], &[])).unwrap();
    node.has_monitor = true;
    let (devices, outcome) = node.look(&demand(&[], &[&oak])).unwrap();
    assert_eq!((devices[0].mode, taken(&devices[0])), (Mode::Mig, &[oak.place][..]));
    assert!(outcome.obstacle(&oak.card, Some(cut("elm", "4g.20gb", 0).place)).is_some());
    node.has_monitor = false;
    let (devices, _) = node.look(&demand(&[], &[&oak])).unwrap();
    assert!(devices[0].mode == Mode::Auto && !node.mig.is_on);
}

#[test]
fn an_instance_that_someone_else_cut_is_never_destroyed_or_given_to_the_pod_of_its_place() {
    let (mut node, oak) = (Node::new("auto"), cut("oak", "3g.20gb", 0));
    node.look(&demand(&[&oak], &[])).unwrap();
    node.reboot();
    node.cut_by_hand(oak.place);
    let (devices, outcome) = node.look(&demand(&[&oak], &[])).unwrap();
    assert_eq!((id_of(&outcome, &oak), devices[1].slots), (None, 0));
    let (devices, _) = node.look(&demand(&[], &[&oak])).unwrap();
    assert_eq!((taken(&devices[0]), devices.len()), (&[oak.place][..], 2));
}

#[test]
fn what_is_at_its_place_after_a_reload_of_the_driver_is_not_ours() {
    let (node, oak) = (&mut Node::new("mig"), cut("oak", "3g.20gb", 0));
    let look = |node: &mut Node, load, demand: Demand| {
        let (mut cutter, settings) =
            (Cutter::new(&HostRoot::new(node.root.path())), node.settings.clone());
        cutter.note_driver_load(load);
        cutter.act(&node.gpus(), (&settings, &demand), |_, change| node.call(change));
        node.mig.instances.len()
    };
    for (load, left) in [(1, 0), (2, 1)] {
        assert_eq!(look(node, 1, demand(&[&oak], &[])), 1);
        assert_eq!(look(node, load, demand(&[], &[&oak])), left);
    }
}

#[test]
fn a_card_that_has_refused_an_instance_is_offered_for_none_until_it_cuts_one() {
    for (mode, when_refusing) in [("mig", (true, false)), ("auto", (false, true))] {
        let (mut node, oak) = (Node::new(mode), cut("oak", "3g.20gb", 0));
        let (mut cutter, settings) =
            (Cutter::new(&HostRoot::new(node.root.path())), node.settings.clone());
        // Whether the card can be cut, and whether it is healthy.
        let mut look = |wanted: &[&Cut], refuses: bool| {
            let change = |_: &Device, change| {
                if refuses { Err(Problem::without_remedy("no")) } else { node.call(change) }
            };
            let gpus = vec![Gpu {
                mig: Some(Ok(MigState { slicing: a100_slicing(), ..MigState::default() })),
                ..gpu("a", 0)
            }];
            cutter.act(&gpus, (&settings, &demand(wanted, &[])), change);
            let mut gpus = node.gpus();
            cutter.offer(&mut gpus, &settings, &[]);
            (
                gpus[0].device.slicing.is_some(),
                gpus[0].device.health == aliquot_model::Health::Healthy,
            )
        };
        assert_eq!([look(&[&oak], true), look(&[], true)], [when_refusing; 2]);
        assert_eq!(look(&[&oak], false), (true, true));
    }
}

#[test]
fn with_its_record_lost_an_instance_is_known_by_its_pods_limits() {
    let (mut node, oak) = (Node::new("mig"), cut("oak", "3g.20gb", 0));
    let id = id_of(&node.look(&demand(&[&oak], &[])).unwrap().1, &oak).unwrap();
    std::fs::write(node.root.path().join("var/lib/aliquot/mig.json"), "junk").unwrap();
    let proof = Demand { unrecorded: vec![(oak.pod.clone(), id.clone())], ..demand(&[&oak], &[]) };
    assert_eq!(id_of(&node.look(&proof).unwrap().1, &oak), Some(id));
    node.look(&demand(&[], &[&oak])).unwrap();
    assert_eq!(node.mig.instances, []);
}

#[test]
fn only_a_rule_lets_it_cut_and_it_clears_up_without_one() {
    let (mut node, oak, elm) =
        (Node::new("mig"), cut("oak", "3g.20gb", 0), cut("elm", "3g.20gb", 4));
    node.look(&demand(&[&oak], &[])).unwrap();
    node.settings = Settings::default();
    let (devices, outcome) = node.look(&demand(&[&oak, &elm], &[])).unwrap();
    assert!(
        devices.len() == 1 && id_of(&outcome, &oak).is_some() && id_of(&outcome, &elm).is_none()
    );
    node.look(&demand(&[], &[&oak])).unwrap();
    assert!(node.mig.instances.is_empty() && node.mig.is_on);
}

#[test]
fn mig_comes_on_by_the_rule_alone_but_not_under_a_share_or_with_a_reset() {
    let mut node = Node::new("mig");
    let mut is_on_after = |demand: &Demand| node.look(demand).is_some() && node.mig.is_on;
    let share = Demand { uncut: [DeviceId("a".into())].into(), ..Demand::default() };
    assert_eq!([&share, &Demand::default(), &share].map(&mut is_on_after), [false, true, false]);
    node.mig.needs_reset = true;
    assert_eq!(node.look(&Demand::default()).unwrap().0[0].mode, Mode::Host);
}

proptest! {
    #![proptest_config(seeded(60))]

    /// Each round has a pod come or go, and then deaths, a monitor or a reboot.
    #[test]
    fn no_death_monitor_or_reboot_loses_a_slice_or_hands_an_instance_on(
        rounds in prop::collection::vec((0..40usize, prop::collection::vec(0..9usize, 0..3), 0..8u8), 1..14),
    ) {
        let (mut node, mut live, mut ended) = (Node::new("auto"), Vec::<Cut>::new(), Vec::<Cut>::new());
        let mut owners = std::collections::BTreeMap::new();
        for (at, (choice, deaths, mishap)) in rounds.into_iter().enumerate() {
            let (slicing, places) = (a100_slicing(), Vec::from_iter(live.iter().map(|it| it.place)));
            let free: Vec<_> = slicing.profiles.iter().flat_map(|it| it.free_places(&places)).collect();
            match free.get(choice % (free.len() + 1)).filter(|_| choice < 25 || live.is_empty()) {
                Some(place) => live.push(Cut { place: *place, ..cut(&at.to_string(), "1g.5gb", 0) }),
                None => ended.extend((!live.is_empty()).then(|| live.remove(choice % live.len()))),
            }
            let demand = demand(&Vec::from_iter(&live), &Vec::from_iter(&ended));
            node.has_monitor = mishap == 0;
            for life in deaths {
                node.life = Some(life);
                node.look(&demand);
            }
            if mishap == 1 {
                node.reboot();
            }
            (node.life, node.has_monitor) = (None, false);
            let (devices, outcome) = node.look(&demand).unwrap();
            prop_assert!(devices.len() == 1 && taken(&devices[0]).is_empty());
            prop_assert_eq!((node.mig.instances.len(), node.mig.is_on), (live.len(), !live.is_empty()));
            for own in &live {
                let owner = owners.entry(id_of(&outcome, own).unwrap()).or_insert(own.pod.clone());
                prop_assert_eq!(&*owner, &own.pod);
            }
        }
    }
}
