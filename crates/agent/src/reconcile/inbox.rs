//! How the watches and the servers reach the state, which only the agent's loop has.

use std::time::Instant;

use anyhow::Context;
use tokio::sync::{mpsc, oneshot};

use super::call::{Call, OpenCall, Verdict};
use super::state::State;

pub type Update = Box<dyn FnOnce(&mut State) + Send>;

/// A pass follows each update.
#[derive(Clone)]
pub struct Inbox(pub mpsc::UnboundedSender<Update>);

impl Inbox {
    pub fn tell(&self, update: impl FnOnce(&mut State) + Send + 'static) {
        // The loop ends only with the process.
        _ = self.0.send(Box::new(update));
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&State) -> T + Send + 'static,
    ) -> Option<T> {
        let (asker, answer) = oneshot::channel();
        self.tell(|state| _ = asker.send(question(state)));
        answer.await.ok()
    }

    pub async fn call(&self, call: Call) -> Verdict {
        let (caller, verdict) = oneshot::channel();
        self.tell(|state| state.calls.push(OpenCall { call, since: Instant::now(), caller }));
        verdict.await.context("the agent is stopping")?
    }
}
