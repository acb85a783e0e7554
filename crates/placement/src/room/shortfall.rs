//! Why a group does not fit.

use std::fmt;

use aliquot_model::Uid;

use crate::unfit::{Unfit, next_card};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lack {
    /// On the node where the member is nearest to fitting.
    Cards(Box<Unfit>),
    Host,
    OpenNode,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortfall {
    pub members: usize,
    /// Those for which there is no room beside the others.
    pub unplaced: Vec<Uid>,
    /// That of the first of them.
    pub lack: Lack,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fitting = self.members.saturating_sub(self.unplaced.len());
        let ordinals =
            ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth"];
        let next = ordinals.get(fitting).unwrap_or(&"next");
        write!(f, "{fitting} of {} fit; the {next} ", self.members)?;
        match &self.lack {
            Lack::Cards(unfit) => match &**unfit {
                Unfit::NoRoom { need, fitting, nearest, .. } => {
                    write!(f, "needs {need}, but {} {nearest}", next_card(*fitting))
                }
                unfit => write!(f, "does not, as {unfit}"),
            },
            Lack::Host => {
                f.write_str("needs more CPU or memory than any node with room for it has left")
            }
            Lack::OpenNode => {
                f.write_str("needs a node that its selectors, affinities and tolerations allow")
            }
        }
    }
}
