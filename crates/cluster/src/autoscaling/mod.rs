//! What Cluster Autoscaler and Karpenter are told. Neither asks an extender, and both take a
//! card's slots for its room, so they would remove full nodes and add none for a waiting share.

pub mod identity;
pub mod pool;
pub mod protection;
pub mod stand_in;
