//! The chart and the image on a real API server, kube-scheduler, kubelet and containerd. Only
//! the hardware is simulated. Each test has a cluster of its own.
#![cfg(test)]

mod admission;
mod cards;
mod chart;
mod dialects;
mod examples;
mod faults;
mod handover;
mod hosts;
mod labels;
mod limiter;
mod pods;
mod rules;
mod testbed;
mod waiting;
