//! The generated messages. Those of the device plugin API are at the top.
#![allow(clippy::all, dead_code)]

tonic::include_proto!("v1beta1");

pub mod pod_resources {
    tonic::include_proto!("v1");
}

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub mod registration {
    tonic::include_proto!("pluginregistration");
}

/// Between our own device plugin and the agent.
pub mod setup {
    tonic::include_proto!("aliquot.v1");
}
