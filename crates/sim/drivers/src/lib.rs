//! Stand-ins for `libnvidia-ml.so.1` and `libdrm_amdgpu.so.1`, which answer from a machine file.
//! One library is installed under both names.
//!
//! Names, layouts and codes are those of the real headers. Every function trusts its caller's
//! pointers as the real one does, which is the safety contract of them all.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]

#[expect(dead_code, reason = "the rest is for the stand-in for CUDA")]
mod cards;
mod drm;
mod facts;
mod mig;
mod mig_state;
mod nvml;
