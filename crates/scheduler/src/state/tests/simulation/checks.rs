//! What must hold after every event, and once the faults have stopped.

use super::*;

impl World {
    /// Runs with no faults, and with no pods coming or going, until nothing has changed for long.
    pub fn calm(&mut self) -> Result<(), String> {
        self.pass(WRITE_LIFE);
        NODES.iter().for_each(|(name, _)| self.cluster.edit_node(name, |it| it.set_agent(true)));
        let (began, mut changed) = (self.now, self.now);
        // A card that has failed is known only once its agent has said so.
        for _ in 0..3 {
            NODES.iter().for_each(|(name, _)| self.sync(name, false));
            self.pass(Duration::from_secs(3));
        }
        let patience = self.leader.scheduler.teams.keep_room_after_seconds;
        self.cluster.audit = self.cluster.has_teams.then(Default::default);
        while self.now < changed + 2 * WRITE_SETTLED {
            if self.now > began + 40 * WRITE_SETTLED {
                return Err(format!("it never settles: {:?}", self.check_rest()));
            }
            // Room that is kept for a long wait would look like a leak.
            if self.now > began + WRITE_SETTLED
                && self.leader.scheduler.teams.keep_room_after_seconds > 0
            {
                self.leader.scheduler.teams.keep_room_after_seconds = 0;
                self.leader.scheduler.keep_no_room();
            }
            let (now, events) = (self.now, self.cluster.logs.each_ref().map(Vec::len));
            (0..3).for_each(|kind| while self.leader.deliver(kind, &self.cluster, now) {});
            self.upkeep(false, false);
            for uid in self.leader.active.clone() {
                self.leader.filter(&uid, &mut self.cluster, now);
            }
            for uid in self.leader.chosen.clone().keys() {
                self.leader.bind(uid, now).map(|write| write.land(&mut self.cluster));
            }
            NODES.iter().for_each(|(name, _)| self.sync(name, false));
            self.check_cards()?;
            let is_quiet = events == self.cluster.logs.each_ref().map(Vec::len);
            changed = if is_quiet { changed } else { now };
            self.pass(Duration::from_secs(if is_quiet { 11 } else { 1 }));
        }
        self.leader.scheduler.teams.keep_room_after_seconds = patience;
        self.cluster
            .flaw_of_teams()
            .or_else(|| self.cluster.has_resizes.then(|| self.cluster.flaw_of_answers())?)
            .map_or_else(|| self.check_rest(), Err)
    }

    pub fn check_cards(&self) -> Result<(), String> {
        // With one leader there is no excuse even for a pod that never starts.
        let booked = self.cluster.overbooked(|_| !self.has_failover, false);
        // Two leaders can book the same room for growth, and only the caps then show who has it.
        let started = || self.cluster.overbooked(|pod| pod.has_started, true);
        if let Some(card) = booked.or(started().filter(|_| !self.cluster.has_resizes)) {
            return Err(format!("{card:?} is overbooked"));
        }
        if let Some(flaw) = self.cluster.has_resizes.then(|| self.cluster.flaw_of_caps()).flatten()
        {
            return Err(flaw);
        }
        if !self.has_failover && self.cluster.spent_of_quota() > QUOTA {
            return Err("the quota is exceeded".into());
        }
        Ok(())
    }

    fn check_rest(&self) -> Result<(), String> {
        let mut fresh = self.cluster.rebuilt(self.now);
        let leak = (self.leader.scheduler.cluster() != fresh.cluster())
            .then(|| "a share has leaked".to_owned());
        let is_work =
            |action: &Action| !matches!(action, Action::Explain { .. } | Action::ReadGangs(_));
        let mut undone =
            fresh.actions(self.now).into_iter().find(is_work).map(|it| format!("{it:?}"));
        for (uid, pod) in self.cluster.pods.iter().filter(|(_, pod)| !pod.has_started) {
            let nodes = NODES.map(|(name, _)| name);
            let cards =
                pod.node.iter().flat_map(|it| &self.cluster.nodes[it.as_str()].inventory.devices);
            let mut grants = pod.assignment.iter().flat_map(|it| it.containers.values().flatten());
            // The agent holds it back until its card has recovered.
            if grants.any(|it| {
                cards.clone().any(|card| card.id == it.id && card.health != Health::Healthy)
            }) {
                continue;
            }
            let verdict = fresh.filter(pod.pending.clone(), &nodes, self.now);
            let has_room = verdict.map_or_else(|all| all.contains(&Rejection::Nominated), |_| true);
            if has_room || pod.assignment.is_some() {
                undone = undone.or(Some(format!("{:?}", self.leader.scheduler.waiters.get(uid))));
            }
        }
        let has_litter = |(name, node): &(&&str, &node::Node)| {
            let pods = self.cluster.pods.values().filter(|it| it.node.as_deref() == Some(name));
            node.files.len() > pods.map(|it| it.pending.request.asks.len()).sum()
        };
        let leak = leak.or(self
            .cluster
            .nodes
            .iter()
            .find(has_litter)
            .map(|it| format!("{} keeps an ended pod's files", it.0)));
        let undone = undone.map(|what| format!("a pod that fits still waits: {what}"));
        leak.into_iter().chain(undone).reduce(|one, other| one + "; " + &other).map_or(Ok(()), Err)
    }
}
