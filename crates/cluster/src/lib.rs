//! Turns Kubernetes objects into the model's values. It calls no API.

pub mod account;
pub mod adoption;
pub mod autoscaling;
pub mod budget;
pub mod claim;
pub mod cordon;
pub mod defrag;
pub mod dialect;
pub mod elastic;
pub mod gang;
pub mod kubelet;
pub mod labels;
pub mod memo;
pub mod mistakes;
pub mod mobility;
pub mod names;
pub mod node;
pub mod node_selection;
pub mod object;
pub mod pod;
pub mod pod_spec;
pub mod pod_state;
pub mod quota;
pub mod request;
pub mod rules;
pub mod slice;
pub mod snapshot;
pub mod view;
pub mod workload;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Written;
