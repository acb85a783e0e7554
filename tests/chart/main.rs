//! The chart, with no cluster.
#![cfg(test)]

mod alerts;
mod platforms;
mod templates;
