//! What `reconcile` asks to have done. An action that fails comes up again.

use std::collections::BTreeMap;

use aliquot_model::{Claim, Uid};
use tokio::sync::oneshot;

use super::call::Verdict;
use super::node::NodeUpdate;
use super::slices::SliceDevices;
use crate::container::spec::ContainerSpec;
use crate::container::token::Token;
use crate::discovery::discoverer::Circumstances;
use crate::kubelet::slots::Offer;

pub enum FileAction {
    WriteSpec(Token, ContainerSpec),
    RemoveFiles(Token),
    RecordClaim(Token, Claim),
    ForgetClaim(Token),
}

pub enum Action {
    /// For the device plugin. Report to `State::slots_error`.
    StoreSlots(Offer),
    File(FileAction),
    /// If one of `first` fails, its error is the answer.
    Answer {
        caller: oneshot::Sender<Verdict>,
        first: Vec<FileAction>,
        verdict: Verdict,
    },
    /// Ends the processes of a borrower that has not been evicted in time.
    Kill(Token),
    /// It runs in the background, so that no container waits for a driver or the API server.
    Start(Job),
}

pub enum Job {
    /// Report to `State::discovered`.
    Discover(Circumstances),
    /// Look into the running containers, and report to `State::inspected`. It has how long each has been idle.
    Inspect(BTreeMap<Uid, BTreeMap<String, u64>>),
    /// Report to `Publication::end`.
    PublishNode(NodeUpdate),
    /// Have the kubelet drop its ended pods' entries, and end `State::clearing`.
    DropEndedEntries,
    /// The DRA plugin and the watch of the slices. It never ends.
    ServeDra,
    /// Report to `Slices::end`.
    PublishSlices(SliceDevices),
}
