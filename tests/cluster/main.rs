//! The chart and the image on a real API server, kube-scheduler, kubelet and containerd. Only
//! the hardware is simulated. Tests that need the same cluster take turns on one.
#![cfg(test)]

mod admission;
mod adoption;
mod agreement;
mod answers;
mod autoscaling;
mod browser;
mod bypass;
mod caps;
mod cards;
mod commands;
mod containers;
mod dialects;
mod doctor;
mod dra;
mod elastic;
mod examples;
#[path = "../compat/expected.rs"]
mod expected;
mod failover;
mod faults;
mod gitops;
mod hami;
mod hosts;
mod kueue;
mod labels;
mod limiter;
mod long;
mod manual;
mod metrics;
mod mig;
mod packing;
mod page;
mod platforms;
mod pods;
mod predecessor;
mod preemption;
mod queue;
mod release;
mod rules;
mod teams;
mod tenants;
mod testbed;
mod upgrade;
mod waiting;
