//! The chart and the image on a real API server, kube-scheduler, kubelet and containerd. Only
//! the hardware is simulated. Each test has a cluster of its own.
#![cfg(test)]

mod admission;
mod adoption;
mod browser;
mod bypass;
mod caps;
mod cards;
mod chart;
mod commands;
mod dialects;
mod doctor;
mod dra;
mod examples;
mod failover;
mod faults;
mod handover;
mod hosts;
mod labels;
mod limiter;
mod long;
mod manual;
mod metrics;
mod packing;
mod page;
mod pods;
mod predecessor;
mod preemption;
mod rules;
mod tenants;
mod testbed;
mod upgrade;
mod waiting;
